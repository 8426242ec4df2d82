"""Models that only the transformers backend runs, and sharding and offloading."""

import json

import pytest

from tests.engines.importer.outcome import messages
from tests.engines.importer.short_jobs import FACTORY

SWIFT = "NPROC_PER_NODE=8 swift sft --dataset d --train_type full --max_length 8 --model"
VERL = (
    "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4"
    " actor_rollout_ref.model.path="
)
ACTOR = "actor_rollout_ref.actor."
MEGATRON = "torchrun pretrain_gpt.py --micro-batch-size 1 --seq-length 8 --lr 1e-4 --train-iters 9"
FILES = {
    "ds.json": {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}},
    "zero3.json": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none"}}},
    "fsdp.yaml": {"distributed_type": "FSDP", "fsdp_config": {"fsdp_offload_params": False}},
    "ds.yaml": {"deepspeed_config": {"zero_stage": 2, "offload_optimizer_device": "cpu"}},
}


@pytest.mark.parametrize(
    ("script", "shard", "offload"),
    [
        (f"{SWIFT} m --deepspeed zero2", None, None),
        (f"{SWIFT} m --deepspeed zero3", "weights", None),
        (f"{SWIFT} m --deepspeed zero2_offload", None, "optimizer"),
        (f"{SWIFT} m --fsdp fsdp2", "weights", None),
        (f"""{SWIFT} m --deepspeed '{json.dumps(FILES["ds.json"])}'""", "weights", "optimizer"),
        (f"torchrun {FACTORY} --deepspeed z3/ds_z0_config.json", None, None),
        (f"torchrun {FACTORY} --deepspeed a/ds_z3_offload_config.json", "weights", "optimizer"),
        (f"torchrun {FACTORY} --deepspeed stage3_no_offload.json", "weights", None),
        (f"torchrun {FACTORY} --deepspeed ds.json", "weights", "optimizer"),
        (f"torchrun {FACTORY} --deepspeed zero3.json", None, None),
        (f"torchrun {FACTORY} --fsdp 'full_shard offload auto_wrap'", "weights", "optimizer"),
        (f"torchrun {FACTORY} --fsdp shard_grad_op auto_wrap", None, None),
        (f"accelerate launch --config_file fsdp.yaml {FACTORY}", "weights", None),
        (f"accelerate launch --config_file ds.yaml {FACTORY}", None, "optimizer"),
        (f"accelerate launch --use_deepspeed --zero_stage 3 {FACTORY}", "weights", None),
        (f"{VERL}m", None, None),
        (f"{VERL}m {ACTOR}strategy=fsdp2", "weights", None),
        (f"{VERL}m {ACTOR}fsdp_config.optimizer_offload=True", None, "optimizer"),
        (f"{VERL}google/gemma-2-9b", "weights", None),
        (f"{MEGATRON} --optimizer-cpu-offload", None, "optimizer"),
    ],
)
def test_sharding_and_offloading_become_keys(script, shard, offload, imported, tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_text(json.dumps(content))
    keys = ("train.engine", "parallel.shard", "parallel.offload")
    assert list(map(imported(script).values.get, keys)) == ["mcore", shard, offload]


def test_a_trainer_that_is_kept_gets_its_own_arguments(imported):
    found = imported(f"{SWIFT} m --deepspeed zero3_offload", engine="swift")
    assert found.values["engine.args"]["deepspeed"] == "zero3_offload"
    assert not found.values.keys() & {"parallel.shard", "parallel.offload"}
    given = {f"{ACTOR}strategy": "fsdp2", f"{ACTOR}fsdp_config.optimizer_offload": True}
    words = " ".join(f"{name}={value}" for name, value in given.items())
    assert (
        imported(f"{VERL}m {words}", engine="verl").values["engine.args"].items() >= given.items()
    )


@pytest.mark.parametrize(
    ("model", "engine", "said"),
    [
        ("openai/gpt-oss-20b", "mcore", "runs on the transformers backend"),
        ("google/gemma-3-4b-it", "mcore", "the data is taken to be text"),
        ("google/gemma-3-4b-it --freeze_vit true", "mcore", "rows may have images"),
        ("Qwen/Qwen2.5-VL-7B-Instruct", "mcore", "rows may have images"),
        ("Qwen/Qwen3-30B-A3B --router_aux_loss_coef 1e-3", "swift", "balances experts"),
        ("THUDM/glm-4-9b-chat", "swift", "own code (transformers has the like of zai-org/glm-4-9b"),
        ("zai-org/glm-4-9b-chat-hf", "mcore", "runs on the transformers backend"),
        ("./plain", "mcore", "runs on the transformers backend"),
        ("./own", "swift", "transformers has it in another form, such as zai-org/"),
        ("./seeing", "mcore", "rows may have images"),
    ],
)
def test_a_model_goes_to_our_trainer_where_that_can_run_it(model, engine, said, imported, tmp_path):
    configs = {
        "plain": {"model_type": "olmo2", "hidden_size": 64},
        "own": {"model_type": "chatglm", "auto_map": {"AutoModel": "modeling_chatglm.Model"}},
        "seeing": {"model_type": "qwen3_vl", "vision_config": {}},
    }
    for name, config in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    found = imported(f"{SWIFT} {model}")
    assert (found.values["train.engine"], said in messages(found)) == (engine, True), messages(
        found
    )
    assert not [finding for finding in found.findings if finding.severity == "error"]


def test_tensor_parallel_gives_way_to_sharded_weights(imported):
    flag = f"{ACTOR}megatron.tensor_model_parallel_size"
    found = imported(f"{VERL}openai/gpt-oss-20b {flag}=4")
    assert (found.values.get("parallel.tensor"), found.values["parallel.shard"]) == (
        None,
        "weights",
    )
    assert "parallel.shard spreads the model" in found.fates[flag]
    assert "gathers the whole model for every token" in messages(found)
