"""`train.precision: fp8`. A CPU stands in for cuBLAS's product, and all else is as on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from transformers import AutoModelForCausalLM, AutoTokenizer

from nodewise.errors import UserError
from nodewise.models.checkpoints import folders
from nodewise.trainer.layout_check import check_layouts
from nodewise.trainer.packing import pack_prompts
from nodewise.workflow.plan import make_plan
from tests.support import dpo, fp8, grpo, lora, needs, reference, runs, tiny
from tests.support.fp8_linears import linears_against_the_definition
from tests.support.ranks import on_ranks
from tests.support.runs import layout


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("wider"), "qwen2", torch.bfloat16, **fp8.SIZES)


@pytest.fixture
def in_fp8(values, wider, monkeypatch):
    monkeypatch.setattr(make_plan, "check_fp8_devices", lambda *_: None)
    return values | {"model.path": wider, "train.precision": "fp8", "train.steps": 3}


@pytest.mark.parametrize(
    ("sizes", "keys", "message"),
    [
        (fp8.SIZES, {}, "Hopper GPUs .* and cluster.accelerator is cpu"),
        (fp8.SIZES, {"model.backend": "transformers"}, "needs the Megatron backend"),
        (fp8.SIZES, {"train.engine": "swift"}, "is for our own trainer"),
        (fp8.SIZES | {"family": "mixtral"}, {}, "dense layers .* and mixtral has others"),
        ({"intermediate_size": 40}, {}, "multiples of 16, and this model has others"),
        ({}, layout(2), "parallel.tensor is 2, .* must divide 1"),
    ],
)
def test_what_cannot_run_is_refused_before_the_queue(sizes, keys, message, values, tmp_path):
    values |= keys | {"model.path": tiny.model(tmp_path / "m", **sizes), "train.precision": "fp8"}
    with pytest.raises(UserError, match=message):
        make_plan.make_plan(runs.config_of(values), {"train"}, on_slurm=False)


def test_so_is_a_sweep_that_would_try_it(values):
    config = runs.config_of(values | {"sweep.space": {"train.precision": ["bf16", "fp8"]}})
    with pytest.raises(UserError, match="Hopper"):
        make_plan.make_plan(config, {"sweep"}, on_slurm=False)


def test_the_three_products_are_those_of_the_rounded_operands(in_fp8):
    cases = [runs.prepare(in_fp8 | layout(2, parallel__sequence=on)) for on in (True, False)]
    on_ranks(2, linears_against_the_definition, cases)


def _errors(found, exact):
    return torch.tensor([(found[name] - exact[name]).norm() / exact[name].norm() for name in exact])


LAYOUTS = {
    "TP 2": layout(2),
    "TP 2 without sequence parallel": layout(2, parallel__sequence=False),
    "TP 2, selective": layout(2, parallel__recompute="selective"),
    "TP 2, full": layout(2, parallel__recompute="full", parallel__recompute_layers=3),
    "interleaved": layout(1, 2, parallel__interleave=2),
    "DP 2": layout(data=2),
    "DP 2, offloaded": layout(data=2, parallel__offload="optimizer"),
    "CP 2": layout(context=2),
    "last layers": layout(1, 2, train__last_layers=3),
}


@pytest.mark.slow
@pytest.mark.ci
def test_every_layout_is_as_near_to_fp32_as_transformers_with_the_same_rounding(in_fp8):
    in_fp8 |= {"train.clip_grad": 1e3, "train.adam_beta1": 0, "train.warmup_steps": 0}
    in_fp8["train.steps"] = 2
    config, model = runs.config_of(in_fp8), runs.prepare(in_fp8).model
    exact = reference.train(config)
    theirs = reference.train(config, model=fp8.transformers_model(config.model.path))
    allowed = 1.5 * _errors(theirs.first_gradients, exact.first_gradients).mean()
    cases = [in_fp8 | keys | {"name": f"case{n}"} for n, keys in enumerate(LAYOUTS.values())]
    runs.train_each(cases, stop_after=1)
    whole = cases[0] | {"name": "whole"}
    *resumed, whole = runs.train_each([*cases, whole])
    losses = {
        name: runs.column(own, "train/loss") for name, own in zip(LAYOUTS, resumed, strict=True)
    }
    for name, folder in zip(LAYOUTS, resumed, strict=True):
        if name != "last layers":
            found = runs.gradients_in(folders.iteration_folder(folder.checkpoints, 1), model)
            errors = _errors(found, exact.first_gradients)
            assert errors.mean() < allowed and errors.max() < 2 * allowed, name
            assert losses[name] == approx(theirs.losses, rel=0.01), name
    assert losses["last layers"][0] == approx(losses["interleaved"][0], rel=1e-5)
    assert losses["TP 2"] == losses["TP 2, selective"] == runs.column(whole, "train/loss")


def _bytes_of_the_layers(run, device):
    model = runs.load_model(run, device)
    weights = (w for w in model.chunks[0].decoder.layers.parameters() if not w.requires_grad)
    return sum(w.untyped_storage().nbytes() for w in weights if w.ndim == 2)


@pytest.mark.slow
@pytest.mark.ci
def test_the_other_methods_run_and_resume_with_current_weights(in_fp8, wider, tmp_path):
    adapter = lora.made_by_peft(wider, tmp_path / "adapter", modules_to_save=["norm"])
    rollouts = grpo.tiny_task(tmp_path) | {"grpo.kl_coef": 0.1, "grpo.mini_batch_size": 2}
    methods = {
        "lora": layout(2, lora__init=adapter, parallel__recompute="selective"),
        "grpo": layout(data=2) | rollouts,
        "lora-grpo": layout(1, 2, lora__init=adapter) | rollouts,
        "dpo": layout(2) | dpo.values_for(tmp_path) | {"train.steps": 3},
        "distill": layout(data=2, train__method="distill", distill__teacher=wider),
    }
    cases, whole = (
        [in_fp8 | keys | {"name": name + mark} for name, keys in methods.items()]
        for mark in ("", "-2")
    )
    runs.train_each(cases, stop_after=1)
    done = dict(
        zip([c["name"] for c in cases + whole], runs.train_each(cases + whole), strict=True)
    )
    norms = {name: runs.column(folder, "train/grad_norm") for name, folder in done.items()}
    for name in methods:
        assert norms[name] == norms[f"{name}-2"], name
    expected = lora.expected_of(cases[0])
    assert runs.column(done["lora"], "train/loss") == approx(expected.losses, rel=0.01)
    assert norms["lora"] == approx(expected.norms, rel=0.1)
    # One bf16 NaN stands for each of the 16 matrices.
    assert on_ranks(1, _bytes_of_the_layers, runs.prepare(cases[0] | layout())) == [2 * 16]


def _logits(run, ids, device):
    pack = pack_prompts([ids.tolist()], 1)
    return runs.load_model(run, device).infer(pack, lambda head, hidden: head.logits(hidden))


@pytest.mark.slow
@torch.no_grad()
def test_a_real_model_loses_no_more_than_the_rounding_must_cost(in_fp8):
    rows, folder = runs.read_lines(needs.shared("gsm8k/train.jsonl"))[:4], needs.smollm()
    text = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows)
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text)[:551])
    models = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        fp8.transformers_model(folder),
    )
    logits = [model(ids[None]).logits[0] for model in models]
    logits += on_ranks(1, _logits, runs.prepare(in_fp8 | {"model.path": folder}), ids)
    exact, theirs, ours = (
        F.cross_entropy(x[:-1].float(), ids[1:], reduction="none") for x in logits
    )
    gap = (ours - exact).abs().mean()
    print(f"{len(exact)} tokens: gap {gap:.3f}, loss {exact.mean():.3f} to {ours.mean():.3f}")
    assert gap < 1.2 * (theirs - exact).abs().mean()


def _trials(device):
    return [trial for _, own in check_layouts("fp8", "gloo", device) for trial in own]


@pytest.mark.slow
def test_the_layout_check_passes():
    trials = on_ranks(2, _trials)[0]
    assert [trial.agrees for trial in trials if trial.precision == "fp8"] == [True] * 5


@pytest.mark.parametrize(("precision", "updates"), [("fp8", 2), ("fp8", 1), ("bf16", 2)])
def test_review_warns_of_a_clip_range_within_the_rounding(precision, updates, values):
    keys = {"train.method": "grpo", "grpo.clip_low": 3e-4, "train.global_batch_size": 4}
    keys |= {"train.precision": precision, "grpo.mini_batch_size": 4 // updates}
    config = runs.config_of(values | keys)
    warned = any("in FP8" in finding.message for finding in config.method.review(config))
    assert warned == ((precision, updates) == ("fp8", 2))
