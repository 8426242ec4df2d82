"""Context parallel changes where tokens lie, and never the result."""

import numpy as np
import pytest
import torch
from pytest import approx

from nodewise.core.storage.files import read_json
from nodewise.core.storage.run_folder import RunFolder
from nodewise.data.samples import IGNORE, Sample
from nodewise.errors import UserError
from nodewise.trainer.methods.supervised import likelihood_loss
from nodewise.trainer.trainer import Trainer
from nodewise.workflow.jobs.prepare_run import prepare_run
from nodewise.workflow.plan.make_plan import make_plan
from nodewise.workflow.plan.model_checks import check_models
from tests.support import any_model, dpo, grpo, lora, reference, runs, tiny
from tests.support.ranks import on_ranks
from tests.support.runs import layout
from tests.support.same_runs import assert_same_runs
from tests.support.tracing import train_traced

OWN, SHARDED = {"model.backend": "transformers"}, {"parallel.shard": "weights"}
RECOMPUTED, OFFLOADED = {"parallel.recompute": "full"}, {"parallel.offload": "optimizer"}
CP2, EP2 = layout(context=2), {"parallel.expert": 2}
IN_CI, SLOW = [pytest.mark.slow, pytest.mark.ci], pytest.mark.slow

# The cases of one launch.
LAUNCHES = {
    "CP 2": {"megatron": ("qwen3", CP2), "sharded": ("llama", CP2 | SHARDED)},
    "options": {
        "full": ("qwen2", CP2 | RECOMPUTED | OFFLOADED | {"parallel.overlap": False}),
        "selective": ("qwen3", CP2 | {"parallel.recompute": "selective", "train.packing": False}),
        "frozen": ("llama", CP2 | {"train.last_layers": 1, "train.micro_batch_size": 1}),
        "own-full": ("qwen3", CP2 | OWN | RECOMPUTED | OFFLOADED),
        "own-frozen": ("llama", CP2 | SHARDED | {"train.last_layers": 1}),
    },
    "four ranks": {
        # Both have fewer KV heads than ranks that want one.
        "tensor": ("qwen3", layout(2, context=2)),
        "context": ("qwen2", layout(context=4)),
        "interleaved": ("llama", layout(1, 2, context=2, parallel__interleave=2)),
    },
    "four ranks, more": {
        "no-sequence": ("qwen3", layout(2, context=2, parallel__sequence=False)),
        "pipeline": ("qwen3", layout(1, 2, context=2, train__last_layers=1)),
        "data": ("llama", layout(data=2, context=2)),
        "sharded": ("llama", layout(data=2, context=2) | SHARDED | RECOMPUTED),
    },
    "mixtures": {name: (name, CP2) for name in tiny.MIXTURES},
    "experts": {
        "split": ("deepseek_v3", CP2 | EP2 | RECOMPUTED),
        "shared": ("qwen2_moe", CP2 | EP2),
    },
    "experts, four ranks": {
        "tensor": ("deepseek_v3", layout(2, context=2, parallel__expert=4)),
        "data": ("glm4_moe", layout(data=2, context=2) | EP2),
        "pipeline": ("qwen3_moe", layout(1, 2, context=2) | EP2),
    },
    "eight ranks": {"all": ("qwen3", layout(2, 2, context=2) | RECOMPUTED)},
}


def assert_trained_as(folder, expected, values):
    case = values["name"]
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4), case
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=1e-4), case
    with torch.no_grad():
        valid = reference.read_labelled(values["data.valid"])
        models = expected.model, any_model.load(folder.export)
        wanted, exported = (any_model.mean_loss(model, valid).item() for model in models)
    evaluated = read_json(folder.evaluation("trained"))["loss"]
    assert (evaluated, exported) == approx((wanted, wanted), abs=1e-4), case


@pytest.mark.parametrize(
    "launch",
    [
        "CP 2",
        pytest.param("four ranks", marks=IN_CI),
        pytest.param("experts", marks=IN_CI),
        *(pytest.param(name, marks=SLOW) for name in ("options", "four ranks, more", "mixtures")),
        *(pytest.param(name, marks=SLOW) for name in ("experts, four ranks", "eight ranks")),
    ],
)
def test_ten_steps_match_transformers(launch, values, tiny_model, shallow_model):
    model_of = shallow_model if launch == "CP 2" else tiny_model
    cases = [
        values | keys | {"name": name, "model.path": model_of(family), "eval.max_new_tokens": 0}
        for name, (family, keys) in LAUNCHES[launch].items()
    ]
    for case, folder in zip(cases, runs.train_each(cases), strict=True):
        assert_trained_as(folder, reference.train(runs.config_of(case)), case)


def _saved_bytes(run, device):
    """What autograd keeps of one sample's forward pass, besides the weights."""
    model = runs.load_model(run, device)
    trainer, ids = Trainer(model, run.config, 1), np.arange(1024) % 256
    # The first rank has no target.
    batch = trainer.batch([Sample(ids, np.where(np.arange(1024) < 1000, IGNORE, ids))])
    kept = {}

    def keep(tensor):
        if tensor.numel() and not isinstance(tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss, norm = trainer.update(batch.packs, likelihood_loss(batch.packs, batch.targets))
    return sum(kept.values()), loss.item(), norm.item()


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({}, 2),
        pytest.param(OWN, 2, marks=IN_CI),
        pytest.param({}, 4, marks=SLOW),
        pytest.param(SHARDED, 4, marks=SLOW),
    ],
    ids=str,
)
def test_a_ranks_activations_fall_with_the_size(keys, size, values):
    # The hooks hand Megatron copies of its weights, which its overlapped sums cannot take.
    values |= keys | {"train.global_batch_size": 1, "parallel.overlap": False}
    (alone,), split = (
        on_ranks(n, _saved_bytes, runs.prepare(values | layout(context=n))) for n in (1, size)
    )
    kept, losses, norms = zip(*split, strict=True)
    print(f"{max(kept) / alone[0]:.3f} of {alone[0]} bytes")
    # Attention's result is kept both by heads and by tokens, and KV heads may be repeated.
    assert max(kept) < 1.2 * alone[0] / size
    assert (sum(losses), *norms) == approx((alone[1], *[alone[2]] * size), rel=1e-5)


def _methods(folder, teacher):
    words = " ".join(chat["messages"][0]["content"] for chat in tiny.chats(60))
    (folder / "text.txt").write_text(words)
    text = dict.fromkeys(("data.train", "data.valid"), folder / "text.txt")
    rewarded = grpo.tiny_task(folder) | {"train.adam_eps": 1e-3, "train.micro_batch_size": 8}
    distilled = {"train.method": "distill", "distill.teacher": teacher, "eval.every": 2}
    whole_answers = {"grpo.ratio": "sequence", "grpo.importance_correction": "sequence"}
    return {
        "pretrain": text | {"train.method": "pretrain", "data.max_length": 33},
        "dpo": dpo.values_for(folder),
        "distill": distilled | {"distill.on_policy": True, "distill.max_new_tokens": 6},
        "grpo": rewarded | whole_answers | {"grpo.kl_coef": 0.1, "grpo.mini_batch_size": 2},
        "given": distilled | {"distill.beta": 0.4},
        "foreseen": rewarded | {"grpo.reward_batch": "group"},
        "carried": rewarded | {"grpo.tokens_per_step": 5, "train.steps": 4},
    }


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        pytest.param(CP2, "pretrain dpo distill grpo", marks=IN_CI),
        pytest.param(CP2, "given foreseen carried", marks=SLOW),
        pytest.param(CP2 | SHARDED, "pretrain dpo distill grpo", marks=SLOW),
        pytest.param(layout(2, context=2), "dpo given grpo", marks=SLOW),
        pytest.param(layout(1, 2, context=2, train__micro_batch_size=2), "dpo grpo", marks=SLOW),
        pytest.param(
            layout(data=2, context=2, train__micro_batch_size=2) | OWN, "foreseen", marks=SLOW
        ),
    ],
    ids=str,
)
def test_each_method_agrees_with_one_rank(keys, names, values, tiny_model, tmp_path):
    methods = _methods(tmp_path, tiny_model("qwen3"))
    cases = [values | {"train.steps": 2, "name": name} | methods[name] for name in names.split()]
    # First, as DPO's reference is cached.
    found = runs.train_each([case | keys for case in cases])
    apart = {"results_dir": tmp_path / "alone", "cache_dir": tmp_path / "cache"}
    assert_same_runs(found, runs.train_each([case | apart for case in cases]))


@SLOW
@pytest.mark.parametrize("keys", [CP2 | EP2, layout(2, context=2) | EP2], ids=str)
def test_balanced_experts_and_replayed_routes_agree_with_one_rank(
    keys, values, tiny_model, tmp_path
):
    methods = _methods(tmp_path, tiny_model("qwen3"))
    values |= {"model.path": tiny_model("glm4_moe"), "train.steps": 3}
    values |= {"moe.balance_loss": 0.3, "moe.bias_rate": 0.01}
    cases = [
        values | {"name": "sft"},
        values | {"name": "grpo", "grpo.replay_routing": True} | methods["grpo"],
    ]
    found = runs.train_each([case | keys for case in cases])
    apart = {"results_dir": tmp_path / "alone"}
    assert_same_runs(found, runs.train_each([case | apart for case in cases]))


@SLOW
def test_a_teacher_on_transformers_is_split_beside_a_student_on_megatron(values, tmp_path):
    """Its window, caps and head are its own."""
    teacher = any_model.model(tmp_path / "teacher", "gemma2")
    values |= {"train.method": "distill", "distill.teacher": teacher, "train.steps": 2}
    values |= {"data.max_length": 256, "eval.every": 2}
    found = runs.train_each([values | CP2])
    assert_same_runs(found, runs.train_each([values | {"results_dir": tmp_path / "alone"}]))


def test_the_size_must_divide_the_teachers_heads_too(values, tmp_path):
    heads = {"num_attention_heads": 2, "num_hidden_layers": 1}
    teacher = {"train.method": "distill", "distill.teacher": tiny.model(tmp_path / "two", **heads)}
    with pytest.raises(UserError, match=r"distill.teacher: parallel.context is 4.* Use 1 or 2\."):
        make_plan(runs.config_of(values | teacher | layout(context=4)), {"train"}, on_slurm=False)


@SLOW
def test_bf16_stays_near_fp32(values):
    values |= CP2 | {"train.precision": "bf16"}
    expected = reference.train(runs.config_of(values))
    for folder in runs.train_each([values | {"name": "megatron"}, values | OWN | {"name": "own"}]):
        assert runs.column(folder, "train/loss") == approx(expected.losses, abs=0.02)
        assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=0.05)


@SLOW
def test_traced_blocks_train_alike(values):
    """A GPU compiles the blocks of the transformers backend."""
    values |= CP2 | SHARDED | RECOMPUTED | {"name": "traced", "train.micro_batch_size": 4}
    task = prepare_run(runs.prepare(values | {"eval.max_new_tokens": 0})).task
    assert all(on_ranks(2, train_traced, task))
    assert_trained_as(RunFolder(task.run.folder), reference.train(runs.config_of(values)), values)


@SLOW
def test_a_run_resumes_across_sizes(values):
    cases = [values | {"name": "megatron"}, values | SHARDED | {"name": "sharded"}]
    cases = [case | {"eval.max_new_tokens": 0} for case in cases]
    runs.train_each([case | CP2 for case in cases], stop_after=3)
    runs.train_each(cases, stop_after=6)
    folders = runs.train_each([case | layout(context=4) for case in cases])
    for case, folder in zip(cases, folders, strict=True):
        assert not folder.earlier.exists()
        assert_trained_as(folder, reference.train(runs.config_of(case)), case)


@SLOW
def test_lora_matches_peft(values, tmp_path):
    values |= CP2 | {"lora.init": lora.made_by_peft(values["model.path"], tmp_path / "start")}
    cases = [values | {"name": "megatron"}, values | SHARDED | {"name": "sharded"}]
    expected = lora.expected_of(values)
    for case, folder in zip(cases, runs.train_each(cases), strict=True):
        assert_trained_as(folder, expected, case)


def _of_type(folder, model_type):
    any_model.model(folder / model_type / "model", model_type)
    return any_model.values_for(folder / model_type) | {"name": model_type}


@SLOW
def test_windows_caps_sinks_latent_attention_and_tables_of_positions(tmp_path):
    types = ("gemma2", "gpt_oss", "deepseek_v3", "gpt2")
    cases = [_of_type(tmp_path, model_type) | CP2 | RECOMPUTED for model_type in types]
    for case, folder in zip(cases, runs.train_each(cases), strict=True):
        assert_trained_as(folder, any_model.expected_of(case), case)


@SLOW
def test_a_model_with_linear_attention_is_refused_once_it_is_converted(tmp_path):
    run = runs.prepare(_of_type(tmp_path, "qwen3_5_text") | CP2)
    with pytest.raises(UserError, match=r"parallel.context is 2.*a sample leaks into the next"):
        check_models(run)


def test_the_proof_finds_a_model_that_packs_but_joins_tokens_outside_attention(tiny_model):
    from nodewise.trainer.model.transformers.proof import Proof

    def with_the_first_token(layer, arguments, options):
        """Every sample's tokens get its first one's state, and a stretch's the stretch's."""
        (hidden,), positions = arguments, options["position_ids"][0]
        starts = (torch.arange(len(positions)) * (positions == 0)).cummax(0).values
        return (hidden + hidden[:, starts],), options

    model = any_model.load(tiny_model("llama"))
    plain = Proof(model).verdict()
    assert (plain.context_refusal, plain.context_multiple) == (None, 4)
    model.model.layers[1].register_forward_pre_hook(with_the_first_token, with_kwargs=True)
    verdict = Proof(model).verdict()
    assert verdict.packs and verdict.shares
    assert "more than attention joins them" in verdict.context_refusal
