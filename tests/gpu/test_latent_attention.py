"""DeepSeek-V3's attention on Megatron-Core, with heads of the published widths."""

import pytest
import torch
from pytest import approx

from tests.support import grpo, runs, tiny
from tests.support.gpu_training import gpu_reference, relative_error, window_rows
from tests.support.runs import layout


@pytest.fixture
def on_gpu(on_gpu, tmp_path):
    """Without experts, whose choice rounding would flip."""
    sizes = {"hidden_size": 256, "intermediate_size": 704, "first_k_dense_replace": 4}
    sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    sizes |= {"q_lora_rank": 96, "kv_lora_rank": 64}
    folder = tiny.model(tmp_path / "latent", "deepseek_v3", torch.bfloat16, **sizes)
    return on_gpu | {"model.path": folder, "model.backend": "megatron"}


def test_in_fp32_two_ranks_match_transformers(on_gpu):
    on_gpu |= layout(2) | {"train.precision": "fp32", "train.steps": 4}
    expected, folder = gpu_reference(on_gpu, torch.float32), runs.train(on_gpu)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=1e-4)


def test_bf16_is_as_near_to_fp32_as_transformers_own_bf16(on_gpu):
    exact, theirs = (gpu_reference(on_gpu, dtype) for dtype in (torch.float32, torch.bfloat16))
    errors = [
        relative_error(found, exact.first_gradients)
        for found in (runs.first_gradients(on_gpu | {"name": "first"}), theirs.first_gradients)
    ]
    print(f"\nours and theirs, gradient errors {errors}")
    assert errors[0] < 1.1 * errors[1]
    assert runs.column(runs.train(on_gpu), "train/loss") == approx(theirs.losses, rel=2**-8)


def test_long_rows_follow_transformers_and_the_sampler_the_update(on_gpu, long_rows, tmp_path):
    sampling = grpo.tiny_task(tmp_path) | {"train.steps": 3, "grpo.max_new_tokens": 24}
    long = on_gpu | long_rows
    found, sampled = runs.train_each([long, on_gpu | sampling | {"name": "grpo"}])
    theirs = gpu_reference(long, torch.bfloat16, window_rows(long))
    assert runs.column(found, "train/grad_norm") == approx(theirs.norms, rel=0.02)
    assert max(runs.column(sampled, "rollout/logprob_gap")) < 0.05
