"""LoRA, DPO, distillation and references under expert parallel."""

import pytest
from pytest import approx

from tests.support import dpo, grpo, lora, runs, tiny
from tests.support.runs import layout
from tests.support.same_runs import assert_same_runs

pytestmark = pytest.mark.slow
EP_2 = layout(data=2, parallel__expert=2)


def _assert_as_on_one_rank(values, keys, *more):
    values |= {"train.steps": 3, "eval.every": 3, "train.adam_eps": 1e-3}
    one, split = runs.train(values | {"name": "one"}), runs.train(values | keys)
    for key in ("train/loss", "train/grad_norm", "eval/loss", *more):
        found, expected = (
            [line[key] for line in runs.read_lines(own.metrics) if key in line]
            for own in (split, one)
        )
        assert found and found == approx(expected, rel=1e-4, abs=1e-5), key
    return split


@pytest.mark.ci
def test_lora_trains_as_peft_does(values, tiny_model, tmp_path):
    base = tiny_model("qwen2_moe")
    # By last words alone, peft would adapt the routed experts too.
    shared = [f"shared_expert.{x}_proj" for x in ("gate", "up", "down")]
    targets = ["q_proj", "o_proj", *shared]
    start = lora.made_by_peft(base, tmp_path / "start", target_modules=targets)
    values |= {"model.path": base, "lora.init": start, "train.steps": 3, "train.warmup_steps": 0}
    values |= layout(2, parallel__expert=2, parallel__recompute="selective")
    expected, folder = lora.expected_of(values), runs.train(values)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "glm4_moe"])
def test_peft_loads_the_adapter_of_a_balanced_run(family, values, tiny_model):
    values |= {"model.path": tiny_model(family), "lora.rank": 4, "moe.balance_loss": 0.3}
    values |= {"train.lr": 2e-2}
    folder = _assert_as_on_one_rank(values, layout(1, 2, 2, parallel__expert=2), "moe/max_load")
    merged = lora.any_model.load(folder.export)
    adapted = lora.loaded(values["model.path"], folder.adapter)
    assert lora.logits(adapted) == approx(lora.logits(merged), abs=1e-4)


def test_dpo_with_an_odd_number_of_validation_pairs(values, tiny_model, tmp_path):
    values |= dpo.values_for(tmp_path) | {"model.path": tiny_model("glm4_moe")}
    values |= {"eval.max_samples": 3, "moe.balance_loss": 0.1, "moe.bias_rate": 0.01}
    keys = EP_2 | {"cache_dir": tmp_path / "cache", "train.packing": False}
    _assert_as_on_one_rank(values, keys, "train/margin", "moe/max_load")


@pytest.mark.parametrize(("teacher", "on_policy"), [("mixtral", False), ("qwen3", True)])
def test_distillation(teacher, on_policy, values, tiny_model, tmp_path):
    values |= {"model.path": tiny_model("qwen3_moe"), "train.method": "distill"}
    values |= {"distill.teacher": tiny.model(tmp_path / "teacher", teacher, num_hidden_layers=3)}
    values |= {"distill.on_policy": True, "distill.max_new_tokens": 6} if on_policy else {}
    _assert_as_on_one_rank(values, EP_2, "eval/divergence")


def _assert_each_as_on_one_rank(cases, folder):
    """By name: what a run learns by, and how it is spread."""
    found = runs.train_each([own | keys | {"name": name} for name, (own, keys) in cases.items()])
    alone = [own | {"name": name, "results_dir": folder} for name, (own, _) in cases.items()]
    assert_same_runs(found, runs.train_each(alone))


def test_references_adapters_and_a_teacher_with_latent_attention(values, tiny_model, tmp_path):
    latent, ep_2 = tiny_model("deepseek_v3"), {"parallel.expert": 2}
    values |= {"train.steps": 2, "train.adam_eps": 1e-2, "train.lr": 1e-2, "eval.max_new_tokens": 0}
    rewarded = values | grpo.tiny_task(tmp_path) | {"model.path": latent, "moe.balance_loss": 0.2}
    rewarded |= {"grpo.kl_coef": 0.1, "grpo.replay_routing": True, "grpo.max_new_tokens": 6}
    rewarded |= {"train.micro_batch_size": 8}
    taught = values | {"train.method": "distill", "distill.teacher": latent, "eval.every": 2}
    cases = {
        "offloaded": (
            rewarded | {"moe.bias_rate": 0.05, "grpo.mini_batch_size": 2},
            layout(context=2, parallel__offload="optimizer", grpo__offload_reference=True) | ep_2,
        ),
        "adapted": (rewarded | {"lora.rank": 2}, layout(2, parallel__recompute="selective") | ep_2),
        "dense-student": (taught, layout(2)),
    }
    _assert_each_as_on_one_rank(cases, tmp_path / "alone")


def test_expert_groups_that_part_a_tensor_parallel_pair(values, tmp_path):
    """Ranks 2 and 3 hold one copy of the model, and serve different groups once it is done."""
    values |= {"model.path": tiny.model(tmp_path / "model", "qwen2_moe", num_experts=6)}
    values |= {"train.steps": 2, "train.global_batch_size": 6, "train.adam_eps": 1e-3}
    values |= {"moe.balance_loss": 0.2, "eval.max_samples": 4, "train.micro_batch_size": 1}
    cases = {"six": (values, layout(2, 1, 3, parallel__expert=3))}
    _assert_each_as_on_one_rank(cases, tmp_path / "alone")
