"""A run with a long backlog, beside others, in a real SQLite store."""

import contextlib
import re
import shutil
import sqlite3
import time

import psutil
import pytest
from mlflow import MlflowClient

from nodewise.analysis.tracking import mlflow_client, rounds, sending, sqlite_store
from nodewise.analysis.tracking.backlog import Backlog
from nodewise.analysis.tracking.follower import sync_to_mlflow
from nodewise.analysis.tracking.sending import send_backlog
from nodewise.core.storage.files import read_lines, write_lines
from tests.analysis.tracking.made_folders import (
    losses_in,
    made,
    made_experiment,
    runs_in,
    send_unsent,
    store_in,
)


def _long(steps):
    return {step: float(step) for step in range(1, steps + 1)}


def _last_losses(store):
    return {name: run.data.metrics.get("train/loss") for name, run in runs_in(store).items()}


@pytest.fixture
def small_shares(monkeypatch):
    monkeypatch.setattr(mlflow_client, "_STEPS_A_SHARE", 10)


def test_each_run_of_an_experiment_gets_its_share_in_a_round(results, small_shares, monkeypatch):
    monkeypatch.setattr(rounds, "_TURN_S", 0)
    monkeypatch.setattr(sending, "GIVE_WAY_S", 0)
    folder, store = made_experiment(results / "e", [0.1], [1]), store_in(results)
    made(folder.runs / "sft-1", "long", _long(35))
    assert send_backlog(Backlog(folder, store), checks=True).behind == [25]
    assert _last_losses(store) == {"e": None, "sft": 10, "rl": 1}
    send_unsent(folder, store)
    assert ("sft", [*_long(35).items()]) in losses_in(store).values()

    # A new store gets all of a long run too, from the command of another.
    store.database.unlink()
    send_unsent(made(results / "other", "other", {1: 1.0}), store)
    assert ("sft", [*_long(35).items()]) in losses_in(store).values()
    assert not store.sqlite.needs_repair()


@pytest.mark.slow
def test_a_command_ends_and_another_sends_while_a_backlog_is_caught_up(results, capsys):
    store = store_in(results)
    send_unsent(short := made(results / "short", "short", {1: 1.0}), store)
    sync_to_mlflow(made(results / "long", "long", _long(100_000)), store)
    said = capsys.readouterr().err
    left = psutil.Process(int(re.search(r"lacks 100,000 steps, which process (\d+)", said)[1]))
    try:
        assert runs_in(store)["long"].info.status == "FINISHED"
        while not _last_losses(store)["long"]:
            assert left.status() != psutil.STATUS_ZOMBIE
            time.sleep(0.3)
        send_unsent(made(short.root, "short", {1: 1.0, 2: 0.5}), store)
        last = _last_losses(store)
        assert last["short"] == 0.5 and last["long"] < 20_000
    finally:
        left.kill()


def test_redone_steps_are_found_and_replaced_without_reading_the_history(results, monkeypatch):
    folder, store = made(results / "a", "a", _long(30_000), status="running"), store_in(results)
    lines = read_lines(folder.metrics)
    write_lines(folder.metrics, lines[:1])
    send_unsent(folder, store)
    (run_id,) = losses_in(store)
    with contextlib.closing(sqlite3.connect(store.database)) as database, database:
        database.executemany(
            "INSERT INTO metrics (key, value, timestamp, run_uuid, step, is_nan)"
            " VALUES ('train/loss', ?, ?, ?, ?, 0)",
            [(x["train/loss"], int(x["time"] * 1000), run_id, x["step"]) for x in lines[1:]],
        )
    shutil.rmtree(folder.work / "tracking")
    redone = [x | {"time": 1e6, "train/loss": -1.0} for x in lines[29_990:29_995]]
    write_lines(folder.metrics, lines[:29_990] + redone)

    connect, thousands = sqlite_store.SqliteStore._connect, []

    def counting(self):
        connection = connect(self)
        connection.set_progress_handler(lambda: thousands.append(1), 1000)
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite_store.SqliteStore, "_connect", counting)
        patch.setattr(sqlite_store, "_ROUTINELY_CHECKED_BYTES", 0)
        patch.delattr(MlflowClient, "get_metric_history")
        send_unsent(folder, store)
    # SQLite takes several instructions for each row that it visits.
    assert 1000 * len(thousands) < 30_000
    held = store.sqlite.history(run_id, "train/loss", 29_988, 40_000)
    assert [value for _, value, _ in held] == [29_989, 29_990, *[-1] * 5]
    assert _last_losses(store) == {"a": -1}
