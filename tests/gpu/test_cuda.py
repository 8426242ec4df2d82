"""The CUDA path on one GPU, which NCCL ranks share."""

import pytest
import torch
from pytest import approx

from nodewise.trainer.kernels import gated_products
from tests.support import runs, tiny
from tests.support.gpu_training import (
    gpu_reference,
    relative_error,
    step_without_waiting,
    window_rows,
)
from tests.support.ranks import on_ranks
from tests.support.runs import layout
from tests.trainer.kernels.cases import compare_all

LAYOUTS = {
    "TP 2": layout(2),
    "PP 2": layout(1, 2),
    "DP 2": layout(1, 1, 2),
    "CP 2": layout(context=2),
}


def _compare_kernels(dtype, device):
    compare_all(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fused_kernels_match_plain_torch(dtype):
    on_ranks(1, _compare_kernels, dtype, accelerator="cuda")


def test_fp32_matches_transformers(on_gpu, wider):
    on_gpu |= {"train.precision": "fp32", "model.path": wider["qwen3"]}
    expected, folder = gpu_reference(on_gpu, torch.float32), runs.train(on_gpu)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=1e-4)


def test_with_cuda_graphs_every_adapter_gets_the_gradient_that_it_gets_without(on_gpu):
    on_gpu |= {"lora.rank": 8, "train.steps": 4, "train.adam_beta1": 0, "train.lr": 1e-3}
    replayed, eager = (
        runs.read_checkpoint(runs.train(on_gpu | keys).checkpoints / "iter_0000004")
        for keys in ({"name": "replayed"}, {"name": "eager", "train.cuda_graphs": False})
    )
    names = [name for name in eager if ".exp_avg." in name]
    assert len(names) == 4 * 7 * 2
    for name in names:
        assert 0 < eager[name].norm() > 10 * (replayed[name] - eager[name]).norm(), name


@pytest.mark.parametrize("case", ["one rank", *LAYOUTS])
def test_bf16_is_as_near_to_fp32_as_transformers_own_bf16(case, on_gpu):
    on_gpu |= LAYOUTS.get(case, {})
    exact, theirs = gpu_reference(on_gpu, torch.float32), gpu_reference(on_gpu, torch.bfloat16)
    gradients = runs.first_gradients(on_gpu | {"name": "gradients"})
    folder = runs.train(on_gpu | {"train.save_every": 4, "eval.every": 5}, evaluate=True)

    losses = torch.tensor([runs.column(folder, "train/loss"), theirs.losses])
    loss_errors = (losses - torch.tensor(exact.losses)).abs().amax(dim=1).tolist()
    errors = [relative_error(g, exact.first_gradients) for g in (gradients, theirs.first_gradients)]
    print(f"\n{case}: ours and theirs, gradient errors {errors}, loss errors {loss_errors}")
    assert errors[0] < 1.1 * errors[1]
    # Small updates vanish when weights are rounded to bf16, so both trail fp32, and by as much.
    assert loss_errors[0] < 1.1 * loss_errors[1]
    assert losses[0].tolist() == approx(theirs.losses, rel=2**-8)


def test_long_even_sequences_which_take_cudnn_and_the_fused_mlp_are_as_near(
    on_gpu, long_rows, tmp_path
):
    assert gated_products._tiles(2 * 1024, 8200) >= gated_products._FEW_TILES
    sizes = {"hidden_size": 256, "intermediate_size": 8200, "head_dim": 64}
    on_gpu["model.path"] = tiny.model(tmp_path / "wide", "qwen2", torch.bfloat16, **sizes)
    on_gpu |= long_rows
    rows = window_rows(on_gpu)
    exact, theirs = (gpu_reference(on_gpu, t, rows) for t in (torch.float32, torch.bfloat16))
    errors = [
        relative_error(found, exact.first_gradients)
        for found in (runs.first_gradients(on_gpu | {"name": "first"}), theirs.first_gradients)
    ]
    print(f"\nours and theirs, gradient errors {errors}")
    assert errors[0] < 1.1 * errors[1]
    # The later steps are replayed from CUDA graphs.
    assert runs.column(runs.train(on_gpu), "train/grad_norm") == approx(theirs.norms, rel=0.02)


@pytest.mark.parametrize("case", LAYOUTS)
def test_two_ranks_give_one_ranks_losses_and_one_rank_resumes_them(case, on_gpu):
    expected = runs.column(runs.train(on_gpu | {"name": "one", "train.steps": 12}), "train/loss")
    runs.train(on_gpu | LAYOUTS[case] | {"train.steps": 12}, stop_after=10)
    found = runs.column(runs.train(on_gpu | {"train.steps": 12}), "train/loss")
    print(f"\n{case}: {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}")
    # One bf16 rounding is 2^-8 of a value.
    assert found == approx(expected, rel=2**-8)


@pytest.mark.parametrize("keys", [layout(), layout(data=2, train__micro_batch_size=1)], ids=str)
def test_replayed_layers_give_the_gradients_and_losses_of_launched_ones(keys, on_gpu, wider):
    on_gpu |= keys | {"model.path": wider["qwen3"], "train.adam_beta1": 0, "train.clip_grad": 0}
    found = [
        runs.train(on_gpu | {"name": str(on), "train.cuda_graphs": on}) for on in (True, False)
    ]
    assert runs.column(found[0], "train/loss") == approx(
        runs.column(found[1], "train/loss"), rel=2**-8
    )
    # With a beta of 0, Adam's moment is the last gradient.
    replayed, launched = (runs.read_checkpoint(f.checkpoints / "iter_0000010") for f in found)
    for key in (key for key in launched if ".exp_avg." in key):
        assert (replayed[key] - launched[key]).norm() < 0.05 * launched[key].norm(), key


@pytest.mark.parametrize(
    "keys", [layout(), layout(2, 2, 2, parallel__interleave=2), layout(context=2)], ids=str
)
def test_the_host_never_waits_inside_a_step(keys, on_gpu):
    run = runs.prepare(on_gpu | keys)
    on_ranks(keys["cluster.devices_per_node"], step_without_waiting, run, accelerator="cuda")
