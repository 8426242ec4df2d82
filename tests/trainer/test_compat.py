"""Each workaround is still needed. When one of these fails, that workaround can go."""

import inspect

import pytest
import torch

from nodewise.trainer.entrypoints.train import run_in_group
from nodewise.trainer.model.megatron import compat
from nodewise.trainer.trainer import Trainer
from tests.support import runs
from tests.support.ranks import RanksFailed, on_ranks


def _train_without(left_out, task, device):
    compat.CPU_PATCHES[:] = [patch for patch in compat.CPU_PATCHES if patch.__name__ != left_out]
    run_in_group(task, device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("name", [patch.__name__ for patch in compat.CPU_PATCHES])
def test_megatron_still_fails_on_a_cpu_without_the_patch(name, values):
    sizes = (1, 2, 2) if name == "_streams" else (2, 2)
    keys = runs.layout(*sizes, train__precision="bf16", train__steps=1)
    task = runs.prepare_run(runs.prepare(values | keys)).task.model_copy(update={"evaluate": []})
    with pytest.raises(RanksFailed, match=r"NVIDIA|CUDA|cuda"):
        on_ranks(4, _train_without, name, task, accelerator=None)


def test_megatron_still_wants_apex_to_accumulate_gradients():
    assert "import fused_weight_gradient_mlp_cuda" in inspect.getsource(compat.layers)


def test_megatron_still_adds_a_bias_in_a_pass_of_its_own():
    assert "output = output + bias" in inspect.getsource(compat.layers)


def _collectives_of_one_replica(run, device):
    compat.skip_data_parallel_traffic = lambda *_: None
    chunk = Trainer(runs.load_model(run, device), run.config, 10).optimizer.chunks[0]
    before = chunk.intra_dp_cp_group._get_sequence_number_for_group()
    chunk.finish_grad_sync()
    return chunk.intra_dp_cp_group._get_sequence_number_for_group() - before


def test_megatron_still_reduces_gradients_over_a_single_replica(values):
    assert on_ranks(1, _collectives_of_one_replica, runs.prepare(values))[0] > 0
