import math
import shutil
import socket

import pytest
from mlflow import MlflowClient

from nodewise.analysis.tracking.follower import sync_to_mlflow
from nodewise.analysis.tracking.sent import SentLog, TrackingStore
from nodewise.core.config.loader import to_yaml
from nodewise.core.storage.files import append_line, write_text
from nodewise.core.storage.run_folder import RunFolder
from tests.analysis.tracking.made_folders import send_unsent
from tests.support import runs


@pytest.fixture
def run(values, results):
    secrets = {"cluster.env": {"HF_TOKEN": "hf_secret"}, "cluster.setup": ["echo " + "x" * 7000]}
    run = runs.prepare(values | secrets)
    runs.prepare_run(run)
    write_text(RunFolder(run.folder).config, to_yaml(run.config))
    return run


def _log(folder, steps, time=1.0):
    for step in steps:
        append_line(
            folder.metrics, {"step": step, "time": time, "train/loss": step, "pass@1": math.nan}
        )


def _steps_in(store):
    client = MlflowClient(store.uri)
    (found,) = client.search_runs(["1"])
    return sorted(m.step for m in client.get_metric_history(found.info.run_id, "train/loss"))


def test_odd_values_are_sent_secrets_are_not_and_no_step_goes_twice(run):
    folder, store = RunFolder(run.folder), TrackingStore.of(run.config)
    _log(folder, range(1, 61))
    send_unsent(folder, store)
    assert SentLog(folder, store).unsent() == []

    # A resume redoes the steps after its checkpoint, and the ledger is lost besides.
    write_text(folder.metrics, "")
    _log(folder, range(1, 71), time=2.0)
    shutil.rmtree(folder.work / "tracking")
    send_unsent(folder, store)

    (found,) = MlflowClient(store.uri).search_runs(["1"])
    assert _steps_in(store) == list(range(1, 71))
    assert math.isnan(found.data.metrics["pass_at_1"])
    assert found.data.params["cluster.setup"].startswith('["echo xxx')
    assert b"hf_secret" not in store.database.read_bytes()


def test_steps_that_arrived_though_the_answer_was_lost_do_not_go_twice(run, monkeypatch):
    folder, store = RunFolder(run.folder), TrackingStore.of(run.config)
    _log(folder, range(1, 6))
    log_batch = MlflowClient.log_batch

    def lose_the_answer(*arguments, **options):
        log_batch(*arguments, **options)
        if options.get("metrics"):
            raise ConnectionResetError

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        patch.setattr(MlflowClient, "log_batch", lose_the_answer)
        send_unsent(folder, store)
    # MLflow itself drops exact repeats, but a resumed job's steps have other times.
    write_text(folder.metrics, "")
    _log(folder, range(1, 9), time=2.0)
    send_unsent(folder, store)
    assert _steps_in(store) == list(range(1, 9))


def test_a_server_that_is_down_is_a_warning_and_nothing_is_marked_as_sent(run, capsys):
    folder = RunFolder(run.folder)
    _log(folder, [1])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{closed.getsockname()[1]}"
        config = runs.loader.with_values(run.config, {"tracking.uri": uri})
        sync_to_mlflow(folder, TrackingStore.of(config))
    assert "MLflow is not up to date" in capsys.readouterr().err
    assert len(SentLog(folder, TrackingStore.of(config)).unsent()) == 1


def test_a_relative_store_lies_where_the_command_was_typed(values, tmp_path):
    config = runs.config_of(values | {"tracking.uri": "sqlite:///my.db"})
    assert TrackingStore.of(config, tmp_path).uri == f"sqlite:///{tmp_path}/my.db"
