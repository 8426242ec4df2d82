"""A varied dozen of transformers' model types. `benchmarks.model_types` tries them all."""

import os

import pytest
from pytest import approx

from nodewise.core.storage.run_folder import RunFolder
from nodewise.trainer.entrypoints.train import run_in_group
from nodewise.trainer.model.transformers.model import TransformersModel
from nodewise.workflow.jobs.prepare_run import prepare_run
from tests.support import any_model, lora, runs
from tests.support.ranks import on_ranks
from tests.support.tracing import train_traced

pytestmark = [pytest.mark.slow, pytest.mark.ci]

# Whether it packs, has a plain head, and runs in our decoder.
PATHS = {
    "gemma2": (True, False, True),  # A window, and soft caps on scores and logits.
    "gpt_oss": (True, True, True),  # Sinks and experts.
    "deepseek_v3": (True, True, True),  # Latent attention, and experts that are saved one by one.
    "granite": (True, False, True),  # Scaled scores and logits.
    "gpt2": (True, True, True),  # A table of positions, and dropout.
    "gpt_neox": (True, True, True),  # Partial RoPE, and a head that is saved under another name.
    "deepseek_v32": (False, True, False),  # Sparse attention, whose indexer takes no gradient.
    "gemma3": (True, True, True),  # A vision tower, which text leaves as it is.
    "qwen3_5_text": (False, True, False),  # Linear attention leaks.
    "mamba2": (False, True, False),
    "bloom": (False, True, False),  # Attention of its own, with ALiBi.
    "llama4_text": (False, True, False),  # Attention within chunks.
}


def _try(folder, model_type, device):
    any_model.model(folder / "model", model_type)
    values = any_model.values_for(folder)
    return any_model.check(values, any_model.expected_of(values), device)


@pytest.mark.parametrize("model_type", PATHS)
def test_it_generates_trains_and_exports_as_transformers_does(model_type, tmp_path):
    (verdict,) = on_ranks(1, _try, tmp_path, model_type)
    assert (verdict.packs, verdict.has_plain_head, bool(verdict.kv_shapes)) == PATHS[model_type]
    assert verdict.kv_shapes or verdict.generates
    assert verdict.packs != any("cannot be packed" in warning for warning in verdict.warnings)


def _compiled(task, cache, device):
    from torch._dynamo.utils import counters

    os.environ.update(TORCHDYNAMO_DISABLE="0", TORCHINDUCTOR_CACHE_DIR=str(cache))
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1")
    TransformersModel.compiles = lambda _: True
    run_in_group(task, device)
    return {name: dict(counters[name]) for name in ("stats", "inductor")}


def test_compiled_blocks_train_alike_and_are_compiled_once(tmp_path):
    any_model.model(tmp_path / "model", "qwen3")
    values = any_model.values_for(tmp_path) | {"parallel.recompute": "full"}
    values |= {"parallel.shard": "weights", "parallel.recompute_layers": 2}
    expected, counts = any_model.expected_of(values), []
    for name in ("first", "second"):
        task = prepare_run(runs.prepare(values | {"name": name})).task
        counts += on_ranks(
            1, _compiled, task.model_copy(update={"evaluate": []}), tmp_path / "code"
        )
        folder = RunFolder(task.run.folder)
        assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
        assert runs.column(folder, "train/grad_norm") == approx(expected.norms, abs=1e-4)
    first, second = counts
    # A block is four graphs around its attention, for one length and then for any. All share them.
    assert first["stats"]["unique_graphs"] == 8
    assert first["inductor"]["fxgraph_cache_miss"] > 0
    assert "fxgraph_cache_miss" not in second["inductor"]


def test_a_model_that_scans_its_sequences_is_not_compiled(tmp_path):
    any_model.model(tmp_path / "model", "qwen3_5_text")
    task = prepare_run(runs.prepare(any_model.values_for(tmp_path) | {"train.steps": 1})).task
    assert on_ranks(1, train_traced, task.model_copy(update={"evaluate": []})) == [0]


def test_a_compiled_block_keeps_its_adapters_after_one_that_has_none(tmp_path):
    base = any_model.model(tmp_path / "model", "qwen3")
    start = lora.made_by_peft(
        base, tmp_path / "start", target_modules=["q_proj", "up_proj"], layers_to_transform=[1]
    )
    values = any_model.values_for(tmp_path) | {"lora.init": start}
    values |= {"train.steps": 1, "train.micro_batch_size": 4}
    expected, task = lora.expected_of(values), prepare_run(runs.prepare(values)).task
    (graphs,) = on_ranks(1, train_traced, task.model_copy(update={"evaluate": []}))
    folder = RunFolder(task.run.folder)
    assert graphs
    assert runs.column(folder, "train/loss") == approx(expected.losses, abs=1e-4)
    assert runs.column(folder, "train/grad_norm") == approx(expected.norms, abs=1e-4)
