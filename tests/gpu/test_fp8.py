"""FP8 on cuBLAS and the fused kernels."""

import pytest
import torch
from pytest import approx

from nodewise.cluster.gpu_generation import HOPPER, local_capability
from nodewise.trainer.kernels.choose import fused_kernels
from nodewise.trainer.model.megatron.fp8_linear import _times
from tests.support import dpo, fp8, grpo, lora, runs
from tests.support.fp8_linears import linears_against_the_definition
from tests.support.ranks import on_ranks
from tests.support.runs import layout
from tests.trainer.kernels.fp8_cases import compare_fp8


@pytest.fixture
def in_fp8(on_gpu):
    if local_capability() < HOPPER:
        pytest.skip("needs Hopper or later")
    return on_gpu | {"train.precision": "fp8"}


def _compare_kernels(device):
    compare_fp8(fused_kernels(), device, torch.bfloat16)


def test_the_kernels_and_the_products_are_as_the_format_defines(in_fp8):
    on_ranks(1, _compare_kernels, accelerator="cuda")
    on_ranks(1, linears_against_the_definition, [runs.prepare(in_fp8)], accelerator="cuda")


def _long_sums(device):
    weight = torch.randn(4096, 14336, device=device, dtype=torch.bfloat16)
    rows = fused_kernels().quantize(weight, weight.abs().amax())
    for count in (1, 15, 127, 256, 257):
        x = torch.randn_like(weight[:count])
        found = _times(fused_kernels().quantize(x), rows, is_fast=True)
        expected = fp8.linear(x.float(), weight)
        assert (found - expected).norm() < 0.02 * expected.norm(), count


def test_cublas_takes_any_number_of_long_rows(in_fp8):
    on_ranks(1, _long_sums, accelerator="cuda")


@pytest.mark.parametrize(
    "keys",
    [{}, {"lora.rank": 8}, {"parallel.recompute": "selective"}, layout(2), layout(data=2)],
    ids=str,
)
def test_it_trains_as_bf16_does(keys, in_fp8):
    """From the second step on, one replica replays CUDA graphs, which must have the new weights."""
    in_fp8 |= keys | {"train.lr": 1e-3}
    found, expected = runs.train_each([in_fp8, in_fp8 | {"name": "b", "train.precision": "bf16"}])
    losses = runs.column(expected, "train/loss")
    assert losses[-1] < 0.95 * losses[0]
    assert runs.column(found, "train/loss") == approx(losses, rel=0.02)


def test_so_do_the_other_layouts_and_methods_through_a_resume(in_fp8, wider, tmp_path):
    own = {
        "pipeline": layout(1, 2),
        "context": layout(context=2),
        "recompute": layout(data=2, parallel__recompute="full"),
        "distill": layout(data=2, train__method="distill", distill__teacher=wider["qwen3"]),
        "dpo": layout(data=2) | dpo.values_for(tmp_path) | {"dpo.beta": 0.002},
    }
    in_fp8 |= {"train.lr": 1e-3}
    cases = [in_fp8 | keys | {"name": name, "train.steps": 6} for name, keys in own.items()]
    in_bf16 = [case | {"name": f"{case['name']}-b", "train.precision": "bf16"} for case in cases]
    runs.train_each(cases, stop_after=3)
    done = [runs.column(folder, "train/loss") for folder in runs.train_each(cases + in_bf16)]
    for name, found, expected in zip(own, done, done[len(own) :], strict=False):
        print(f"\n{name}: {found}\nin bf16: {expected}")
        assert expected[-1] < 0.95 * expected[0], name
        assert found == approx(expected, rel=0.02), name


def test_each_adapter_gets_about_its_gradient_of_bf16(in_fp8, long_rows, tmp_path):
    """In the third step, which replays a CUDA graph. Programs share the sums over so many rows."""
    adapter = lora.made_by_peft(in_fp8["model.path"], tmp_path / "adapter")
    in_fp8 |= long_rows | {"lora.init": adapter, "train.lr": 1e-7, "train.adam_beta1": 0}
    in_fp8["train.clip_grad"] = 0
    found, expected = (
        runs.read_checkpoint(folder.checkpoints / "iter_0000003")
        for folder in runs.train_each([in_fp8, in_fp8 | {"name": "b", "train.precision": "bf16"}])
    )
    names = [name for name in expected if ".exp_avg." in name]
    errors = torch.stack([(found[n] - expected[n]).norm() / expected[n].norm() for n in names])
    print(f"gradient errors {errors.mean()}, at most {errors.max()}")
    assert len(errors) == 4 * 7 * 2
    # In plain torch on a CPU, the rounding costs a matrix up to 0.33. Half of a sum would cost 0.7.
    assert errors.max() < 0.45


@pytest.mark.parametrize("keys", [{}, {"lora.rank": 8, "train.lr": 3e-3}], ids=str)
def test_decoding_graphs_have_the_weights_of_each_step(keys, in_fp8, tmp_path):
    keys = {"train.steps": 4, "train.lr": 1e-3, "grpo.kl_coef": 0.1} | keys
    folder = runs.train(in_fp8 | grpo.tiny_task(tmp_path) | keys)
    gaps = runs.column(folder, "rollout/logprob_gap")
    assert max(gaps) < 0.2 < max(runs.column(folder, "train/kl")) ** 0.5
