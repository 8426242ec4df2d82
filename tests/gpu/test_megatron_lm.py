"""Megatron-LM's own pretrain_gpt.py, as an engine."""

import os
import re
from pathlib import Path

import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from pytest import approx

from nodewise.core.storage.run_folder import RunFolder
from tests.support import runs
from tests.support.commands import finish, start

_WITHOUT_TRANSFORMER_ENGINE = {
    "transformer_impl": "local",
    "use_distributed_optimizer": False,
    "no_rope_fusion": True,
    "no_persist_layer_norm": True,
    "no_masked_softmax_fusion": True,
    "no_gradient_accumulation_fusion": True,
}


def _counting(prefix):
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for first in range(2000):
        builder.add_document(torch.arange(first, first + 100) % 200, [100])
    builder.finalize(f"{prefix}.idx")
    return f"{prefix}.bin"


def test_it_learns_and_a_run_given_more_steps_goes_on_as_an_unbroken_one(on_gpu, tmp_path):
    if not (checkout := os.environ.get("NODEWISE_TEST_MEGATRON_LM")):
        pytest.skip("needs a checkout of Megatron-LM in NODEWISE_TEST_MEGATRON_LM")
    values = {key: on_gpu[key] for key in ("results_dir", "model.path", "cluster.accelerator")} | {
        **{"model.init": "random", "data.train": _counting(tmp_path / "counting")},
        **{"train.engine": "megatron-lm", "engine.entry": Path(checkout) / "pretrain_gpt.py"},
        **{"engine.args": _WITHOUT_TRANSFORMER_ENGINE, "data.max_length": 64, "eval.every": 10},
        **{"train.method": "pretrain", "train.lr": 1e-3, "train.decay_steps": 20},
    }

    def run(name, steps):
        keys = {"name": name, "train.steps": steps}
        config = runs.write_config(tmp_path / f"{name}.yaml", values | keys)
        return start("nodewise", "run", config, cwd=tmp_path)

    for process in (run("whole", 20), run("broken", 10)):
        finish(process)
    finish(run("broken", 20))

    whole, broken = (RunFolder(values["results_dir"] / name) for name in ("whole", "broken"))
    log, losses = (whole.logs / "train-node0.log").read_text(), runs.column(whole, "train/loss")
    assert losses == [float(loss) for loss in re.findall(r"lm loss: (\S+)", log)]
    assert losses[-1] < losses[0] / 1.5
    assert runs.column(broken, "step") == list(range(1, 21))
    assert runs.column(broken, "train/grad_norm") == approx(
        runs.column(whole, "train/grad_norm"), rel=2**-8
    )
    # Before 0.21, Megatron-LM prints for a launch's second step the mean of its first two.
    resumed = runs.column(broken, "train/loss")
    assert resumed.pop(11) in (
        approx(losses[11], rel=2**-8),
        approx(sum(losses[10:12]) / 2, rel=2**-8),
    )
    assert resumed == approx(losses[:11] + losses[12:], rel=2**-8)
    assert list(whole.export.rglob("*.distcp"))
