"""The transformers backend, and the offloaded optimizer, on a GPU."""

import pytest
from pytest import approx

from tests.support import any_model, grpo, runs
from tests.support.runs import layout

SHARDED = layout(data=2, parallel__shard="weights")


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_sharded_and_in_fp32_it_matches_transformers(model_type, tmp_path):
    any_model.model(tmp_path / "model", model_type)
    values = any_model.values_for(tmp_path) | SHARDED
    values |= {"cluster.accelerator": "cuda", "train.precision": "fp32"}
    expected, folder = any_model.expected_of(values), runs.train(values)
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, rel=1e-3)


@pytest.mark.parametrize("backend", ["megatron", "transformers"])
def test_an_offloaded_optimizer_gives_the_same_steps_in_less_memory(backend, on_gpu):
    on_gpu |= {"model.backend": backend, "train.cuda_graphs": False}
    usual = runs.train(on_gpu | {"name": "usual"})
    runs.train(on_gpu | {"parallel.offload": "optimizer"}, stop_after=4)
    folder = runs.train(on_gpu | {"parallel.offload": "optimizer"})
    assert runs.column(folder, "train/loss") == approx(runs.column(usual, "train/loss"), rel=2**-8)
    peaks = (runs.column(own, "perf/max_memory_allocated_gb")[3] for own in (folder, usual))
    assert next(peaks) < next(peaks)


def test_in_bf16_both_backends_agree(on_gpu):
    megatron, own = (
        runs.column(runs.train(on_gpu | keys), "train/loss") for keys in ({"name": "a"}, SHARDED)
    )
    assert own == approx(megatron, rel=2**-7)


def test_its_decoder_and_its_trainer_agree(on_gpu, tmp_path):
    on_gpu |= grpo.tiny_task(tmp_path) | SHARDED | {"train.steps": 2, "grpo.kl_coef": 0.01}
    assert max(runs.column(runs.train(on_gpu), "rollout/logprob_gap")) < 0.05
