"""Distillation on a GPU, against plain torch on the CPU."""

import pytest
import torch
from pytest import approx

from nodewise.core.storage.run_folder import RunFolder
from tests.support import any_model, reference, runs, tiny
from tests.support.commands import nodewise
from tests.support.distill import ON_POLICY, loss_and_reference
from tests.support.runs import layout


@pytest.fixture
def distilling(on_gpu, wider):
    return on_gpu | {"train.method": "distill", "distill.teacher": wider["qwen3"], "train.steps": 4}


@pytest.mark.parametrize("keys", [layout(), layout(2, distill__beta=0.4)], ids=str)
def test_it_matches_plain_torch_in_either_precision(keys, distilling):
    distilling |= keys
    loss, expected = loss_and_reference(distilling)
    exact, rounded = runs.train_each(
        [distilling | {"name": own, "train.precision": own} for own in ("fp32", "bf16")]
    )
    assert runs.column(exact, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(exact, "train/grad_norm") == approx(expected.norms, rel=1e-4)

    # Small updates vanish when weights are rounded to bf16, so the reference must round them too.
    student = any_model.load(distilling["model.path"], torch.bfloat16)
    student.lm_head.register_forward_hook(lambda *call: call[-1].float())
    expected = reference.train(runs.config_of(distilling), loss_of=loss, model=student)
    assert runs.column(rounded, "train/loss") == approx(expected.losses, abs=0.02)
    assert runs.column(rounded, "train/grad_norm") == approx(expected.norms, rel=0.05)


def test_on_policy_it_draws_and_learns_what_the_cpu_does(distilling, tmp_path):
    rows = [{"prompt": "abc"[: n % 3 + 1] * (n + 1)} for n in range(11)]
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    distilling |= ON_POLICY | {"data.train": prompts, "data.valid": prompts}
    distilling["train.precision"] = "fp32"
    found = runs.train(distilling)
    # The launcher hides the GPU from a CPU's ranks.
    on_cpu = distilling | {"name": "cpu", "cluster.accelerator": "cpu"}
    nodewise("run", runs.write_config(tmp_path / "cpu.yaml", on_cpu), cwd=tmp_path)
    expected = RunFolder(on_cpu["results_dir"] / "cpu")
    for name in ("train/loss", "train/grad_norm", "rollout/length"):
        assert runs.column(found, name) == approx(runs.column(expected, name), rel=1e-4), name
