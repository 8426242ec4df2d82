"""Data sets, logged models and device use in a real SQLite store."""

import hashlib
import json
import math
import shutil
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file, save_file

from nodewise.core.storage.checked_json import write_checked
from nodewise.core.storage.files import write_json, write_lines, write_text
from nodewise.core.storage.run_folder import RunFolder
from nodewise.workflow.jobs import provenance
from nodewise.workflow.jobs.earlier import set_aside, set_run_aside
from nodewise.workflow.plan.make_plan import make_plan
from tests.analysis.tracking.made_folders import made, runs_in, send_unsent, store_in, write_steps
from tests.support import runs

_NORM = "model.norm.weight"


def _export(folder, source, mark):
    """A real model, whose last norm has `mark` for every weight."""
    shutil.copytree(source, folder.export)
    tensors = load_file(source / "model.safetensors")
    tensors[_NORM] = torch.full_like(tensors[_NORM], mark)
    save_file(tensors, folder.export / "model.safetensors", {"format": "pt"})
    write_json(folder.export / "conversion.json", {"tensors": {_NORM: mark}})


def _loaded(version):
    model = mlflow.pyfunc.load_model(f"models:/mine/{version}", suppress_warnings=True)
    network = model.get_raw_model().model
    return Path(network.name_or_path), network.state_dict()[_NORM][0].item()


def _outputs(store):
    return MlflowClient(store.uri).get_run(runs_in(store)["a"].info.run_id).outputs.model_outputs


def _said(version):
    return mlflow.models.get_model_info(f"models:/mine/{version}").metadata["export"]


@pytest.fixture
def use(monkeypatch):
    return lambda store: monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)


def _register_latest(folder, store):
    send_unsent(folder, store)
    model = max(MlflowClient().search_logged_models(["1"]), key=lambda m: m.creation_timestamp)
    return mlflow.register_model(model.model_uri, "mine").version


def test_a_registered_model_loads_its_own_weights_wherever_they_go(
    results, tiny_model, tmp_path, use
):
    folder, source = made(results / "a", "a", {1: 1.0}), tiny_model("llama")
    use(store := store_in(results))
    _export(folder, source, 1.0)
    first = _register_latest(folder, store)
    assert (_said(first), _loaded(first)) == (str(folder.export), (folder.export, 1.0))
    stored = sum(f.stat().st_size for f in store.sqlite.artifacts.rglob("*") if f.is_file())
    assert stored < 20_000 < (folder.export / "model.safetensors").stat().st_size

    model = mlflow.pyfunc.load_model("models:/mine/1", model_config={"max_new_tokens": 3})
    tokenizer, network = model.get_raw_model().tokenizer, model.get_raw_model().model
    chat = [{"role": "user", "content": "abc"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    new = network.generate(**prompt, max_new_tokens=3)[0, prompt["input_ids"].shape[1] :]
    assert model.predict([chat]) == [tokenizer.decode(new, skip_special_tokens=True)] != [""]

    # The run is extended, and nothing has told MLflow yet.
    kept = set_aside(folder, [folder.export]) / "export"
    write_steps(folder, {1: 1.0, 2: 0.5})
    _export(folder, source, 2.0)
    assert _loaded(first) == (kept, 1.0)
    second = _register_latest(folder, store)
    assert (_said(first), _said(second)) == (str(kept), str(folder.export))
    assert sorted(output.step for output in _outputs(store)) == [1, 2]

    replaced = set_run_aside(folder) / "export"
    _export(made(folder.root, "other", {1: 1.0}), source, 3.0)
    shutil.rmtree(kept)
    send_unsent(folder, store)
    assert (_said(first), _said(second)) == ("(deleted)", str(replaced))
    with pytest.raises(FileNotFoundError, match="weights are no longer in"):
        _loaded(first)

    # Another run's command is the first to open the store after a move.
    new = results.rename(tmp_path / "new")
    use(store := store_in(new))
    send_unsent(made(new / "b", "b", {}), store)
    assert _loaded(second) == (new / replaced.relative_to(results), 2.0)


def test_sending_again_repeats_no_model_or_metric_and_brings_back_no_deleted_model(results):
    folder, store = made(results / "a", "a", {1: 1.0}), store_in(results)
    write_text(folder.export / "config.json", "{}")
    send_unsent(folder, store)
    write_text(folder.export / "model.safetensors", "weights")
    write_json(folder.evaluation("trained"), {"loss": math.nan, "perplexity": math.inf})
    send_unsent(folder, store)
    shutil.rmtree(folder.work)
    send_unsent(folder, store)
    client, run = MlflowClient(store.uri), runs_in(store)["a"]
    (model,), (output,) = client.search_logged_models(["1"]), _outputs(store)
    assert (model.model_id, model.status) == (output.model_id, "READY")
    assert [len(client.get_metric_history(run.info.run_id, k)) for k in run.data.metrics] == [1] * 3

    client.delete_logged_model(model.model_id)
    write_text(folder.report, "later")
    send_unsent(folder, store)
    assert not client.search_logged_models(["1"])


@pytest.mark.parametrize("has_own_file", [True, False])
def test_data_sets_have_their_files_digests(has_own_file, values, results):
    values |= {} if has_own_file else {"data.valid": None, "data.valid_share": 0.25}
    run = runs.prepare(values)
    task = runs.prepare_run(run).task
    provenance.begin_segment(task, make_plan(run.config, {"train"}, False, dry_run=True).code)
    write_text((folder := RunFolder(run.folder)).config, "name: run")
    send_unsent(folder, store := store_in(results))

    found = {}
    for each in runs_in(store)["run"].inputs.dataset_inputs:
        tags, source = {t.key: t.value for t in each.tags}, json.loads(each.dataset.source)["uri"]
        assert each.dataset.digest == hashlib.sha256(Path(source).read_bytes()).hexdigest()[:32]
        found[tags["mlflow.data.context"]] = (each.dataset.name, tags["rows"])
    assert (found["training"], found["validation"]) == (
        (("train.jsonl", "20"), ("valid.jsonl (validation)", "7"))
        if has_own_file
        else (("train.jsonl (15 rows kept)", "15"), ("train.jsonl (5 rows held out)", "5"))
    )


def test_device_hours_count_each_launch_with_the_devices_that_it_had(results):
    folder, store = made(results / "a", "a", {}), store_in(results)
    line = {"step": 1, "time": 1.0, "perf/mfu": 0.25, "perf/max_memory_allocated_gb": 61.5}
    write_lines(folder.metrics, [line, line | {"step": 2, "perf/mfu": None}])
    segments = [
        {"started": "1970-01-01T00:00:10+00:00", "ranks_per_node": [8, 8]},
        {"started": "1970-01-01T02:00:00+00:00", "ranks_per_node": [4]},
    ]
    write_checked(folder.provenance, {"segments": segments})
    attempts = [{"started": 5, "seconds": 3600}, {"started": 7200.5, "seconds": 1800}]
    write_checked(folder.attempts, {"attempts": attempts})
    send_unsent(folder, store)
    assert {k: v for k, v in runs_in(store)["a"].data.metrics.items() if "system/" in k} == {
        "system/devices": 4,
        "system/device_hours": 16 * 1 + 4 * 0.5,
        "system/mfu_percentage": 25,
        "system/peak_memory_gib": 61.5,
    }
