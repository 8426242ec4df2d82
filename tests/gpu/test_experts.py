"""Mixtures of experts on one GPU, which NCCL ranks share."""

import pytest
import torch
from pytest import approx

from tests.support import grpo, runs, tiny
from tests.support.gpu_training import gpu_reference, relative_error, step_without_waiting
from tests.support.ranks import on_ranks
from tests.support.runs import layout
from tests.trainer.kernels.cases import compare_experts

EP_2 = layout(data=2, parallel__expert=2)
BALANCED = {"moe.balance_loss": 0.01, "moe.bias_rate": 0.001}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """With a dense layer, a shared expert, groups and a bias."""
    sizes = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 4099, "head_dim": 64}
    sizes |= {"moe_intermediate_size": 96, "n_group": 2, "topk_group": 1}
    return tiny.model(tmp_path_factory.mktemp("mixture"), "glm4_moe", torch.bfloat16, **sizes)


@pytest.fixture
def on_gpu(on_gpu, mixture):
    return on_gpu | {"model.path": mixture}


def _compare_kernels(device):
    for dtype in (torch.float32, torch.bfloat16):
        compare_experts(device, dtype)


def test_the_experts_kernels_match_plain_torch():
    on_ranks(1, _compare_kernels, accelerator="cuda")


def test_in_fp32_one_rank_matches_transformers_and_two_match_one(on_gpu):
    on_gpu |= {"train.precision": "fp32", "train.steps": 4}
    expected = gpu_reference(on_gpu, torch.float32)
    for name, keys in {"one": {}, "two": EP_2}.items():
        folder = runs.train(on_gpu | keys | {"name": name, "eval.every": 4})
        assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
        assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=1e-4)


def test_bf16_gradients_are_as_near_to_fp32_as_transformers_own(on_gpu):
    """Rounding flips some tokens' experts on either side, hence the wide margin."""
    on_gpu |= {"train.steps": 1, "train.warmup_steps": 0}
    exact, theirs = (
        gpu_reference(on_gpu, t).first_gradients for t in (torch.float32, torch.bfloat16)
    )
    ours = runs.first_gradients(on_gpu)
    for name in (name for name in exact if name.endswith("gate_up_proj")):
        stem, experts = name.removesuffix("gate_up_proj"), range(len(exact[name]))
        for fused, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            each = [torch.cat([ours[f"{stem}{n}.{x}_proj.weight"] for x in parts]) for n in experts]
            ours[stem + fused] = torch.stack(each)
    errors = [relative_error(own, exact) for own in (ours, theirs)]
    print(f"\nours and theirs, gradient errors {errors}")
    assert errors[0] < 2 * errors[1]


def test_two_ranks_give_one_ranks_losses_and_one_rank_resumes_them(on_gpu):
    on_gpu |= BALANCED | {"train.steps": 12}
    expected = runs.column(runs.train(on_gpu | {"name": "one"}), "train/loss")
    runs.train(on_gpu | EP_2 | {"parallel.recompute": "selective"}, stop_after=10)
    found = runs.column(runs.train(on_gpu), "train/loss")
    print(f"\nEP 2: {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}")
    assert found == approx(expected, rel=2**-8)


def test_without_expert_parallel_the_host_never_waits_inside_a_step(on_gpu):
    on_ranks(1, step_without_waiting, runs.prepare(on_gpu | BALANCED), accelerator="cuda")


@pytest.mark.parametrize("keys", [layout(), EP_2], ids=["from graphs", "EP 2"])
def test_the_sampler_and_the_update_agree(keys, on_gpu, tmp_path):
    on_gpu |= grpo.tiny_task(tmp_path) | keys | {"train.steps": 2, "grpo.replay_routing": True}
    on_gpu |= {"grpo.max_new_tokens": 40}
    for line in runs.read_lines(runs.train(on_gpu).metrics):
        print(f"\ngap {line['rollout/logprob_gap']}, mismatch {line['moe/routing_mismatch']}")
        assert line["rollout/logprob_gap"] < 0.05
        assert line["moe/routing_mismatch"] < 0.1
