"""A real SQLite store that is damaged, deleted, locked or moved, and folders that are copied."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from nodewise.analysis.tracking import mlflow_client, repair, sqlite_store
from nodewise.analysis.tracking.sent import SentLog
from nodewise.cli import ui
from nodewise.core.storage.files import write_text
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import NodewiseError
from tests.analysis.tracking.made_folders import (
    losses_in,
    made,
    send_unsent,
    store_in,
    with_sweep,
    write_steps,
)


def _zero_the_metrics(path):
    with contextlib.closing(sqlite3.connect(path)) as store:
        ((page,),) = store.execute("SELECT rootpage FROM sqlite_master WHERE name = 'metrics'")
        ((size,),) = store.execute("PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))


_DAMAGE = {
    "overwritten": lambda path: path.write_bytes(b"no database" * 999),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:9000]),
    "one page": _zero_the_metrics,
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize(
    "how",
    [
        "one page",
        "deleted",
        *(
            pytest.param(how, marks=pytest.mark.slow)
            for how in ("overwritten", "cut short", "emptied")
        ),
    ],
)
def test_a_corrupt_or_deleted_store_is_rebuilt_from_every_run_folder(how, results, capsys):
    store, other = store_in(results), store_in(results, "other")
    a = with_sweep(made(results / "a", "a2", {1: 3.0, 2: 2.0}))
    made(a.earlier / "1", "a1", {1: 5.0})
    b = made(results / "b", "b", {4: 1.0}, "other")
    made(results / "not-here", "n", {1: 1.0}, uri="'sqlite:///elsewhere.db'")
    made(results / "broken", "x", {1: 1.0}).state.write_bytes(bytes(9))
    send_unsent(a, store)
    send_unsent(b, other)
    assert capsys.readouterr().out == ""

    _DAMAGE[how](store.database)
    old = [store.database.read_bytes()] if store.database.exists() else []
    send_unsent(b, other)
    assert "is rebuilt from the run folders" in capsys.readouterr().out
    assert [path.read_bytes() for path in results.glob("mlflow.db.damaged-*")] == old
    assert [*losses_in(other).values()] == [("b", [(4, 1.0)])]
    assert sorted(losses_in(store).values()) == [
        *(("a", [(1, 3.0), (2, 2.0)]), ("a", [(1, 5.0)]), ("a sweep", []), ("seed=1", [(1, 7.0)]))
    ]
    assert SentLog(a, store).unsent() == []
    assert not store.sqlite.needs_repair()


def test_a_rebuild_that_was_cut_short_is_finished_by_the_next_command(results, monkeypatch):
    a, _ = (made(results / name, name, {1: 1.0}) for name in "ab")
    send_all = mlflow_client.MlflowSender.send_all

    def die_after_one(sender, folders):
        send_all(sender, folders)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mlflow_client.MlflowSender, "send_all", die_after_one)
        send_unsent(a, store_in(results))
    send_unsent(a, store_in(results))
    assert len(losses_in(store_in(results))) == 2


def test_a_locked_or_unreachable_store_is_left_alone(results, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_store, "_WAIT_S", 0.01)
    folder, store = made(results / "a", "a", {1: 1.0}), store_in(disk := tmp_path / "disk")
    send_unsent(folder, store)
    before = losses_in(store)
    with contextlib.closing(sqlite3.connect(store.database)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            repair.repair(folder, store, store.sqlite)
        assert SentLog(folder, store).unsent() == []
    disk.rename(tmp_path / "unmounted")
    with pytest.raises(NodewiseError, match="If its disk is not mounted"):
        send_unsent(folder, store)
    (tmp_path / "unmounted").rename(disk)
    assert (losses_in(store), [*disk.glob("*damaged*")]) == (before, [])


@pytest.mark.parametrize("is_released", [False, True])
def test_a_copy_gets_runs_of_its_own_and_a_renamed_run_does_not(is_released, results):
    a, store = with_sweep(made(results / "a", "a", {1: 3.0})), store_in(results)
    send_unsent(a, store)
    before = losses_in(store)
    if is_released:
        shutil.rmtree(a.work / "tracking")
        for run_id in before:
            MlflowClient(store.uri).delete_tag(run_id, "nodewise.folder")
    b = RunFolder(shutil.copytree(a.root, results / "b"))
    write_steps(b, {1: 3.0, 2: 2.5})
    for folder in (b, a, b):
        send_unsent(folder, store)
    both = losses_in(store)
    own = sorted(both[run_id] for run_id in both.keys() - before.keys())
    assert own == [("b", [(1, 3.0), (2, 2.5)]), ("b sweep", []), ("seed=1", [(1, 7.0)])]
    assert both.items() >= before.items()

    shutil.rmtree(a.work / "tracking")
    write_steps(c := RunFolder(a.root.rename(results / "c")), {1: 3.0, 2: 1.0})
    send_unsent(c, store)
    after = losses_in(store)
    assert after.keys() == both.keys()
    assert ("c", [(1, 3.0), (2, 1.0)]) in [after[run_id] for run_id in before]


@pytest.mark.parametrize("how", ["moved", "copied", "moved from a shared store"])
def test_a_moved_results_folder_keeps_its_runs_and_their_artifacts(how, results, tmp_path):
    store = store_in(tmp_path / "shared" if "shared" in how else results)
    for name in "ab":
        send_unsent(made(results / name, name, {1: 3.0}), store)
    before, new = losses_in(store), tmp_path / "it's new"
    (shutil.copytree if how == "copied" else shutil.move)(results, new)
    # MLflow remembers a run's artifact folder for as long as a process lives.
    _artifact_repos_cache.clear()
    store = store if "shared" in how else store_in(new)
    write_steps(a := RunFolder(new / "a"), {1: 3.0, 2: 2.0})
    write_text(a.report, "later")
    send_unsent(a, store)
    send_unsent(made(new / "c", "c", {}), store)

    after, client = losses_in(store), MlflowClient(store.uri)
    assert sorted(after[run_id] for run_id in before) == [
        ("a", [(1, 3.0), (2, 2.0)]),
        ("b", [(1, 3.0)]),
    ]
    reports = [Path(client.download_artifacts(run_id, "report.html")) for run_id in after]
    assert sorted(report.read_text() for report in reports) == ["b", "c", "later"]
    assert len([*store.sqlite.artifacts.glob("*/artifacts/report.html")]) == 3
    assert results.exists() == (how == "copied")


@pytest.mark.slow
def test_the_ui_repairs_a_moved_store_though_its_config_names_no_run(
    results, tmp_path, monkeypatch
):
    send_unsent(made(results / "a", "a", {1: 3.0}), store_in(results))
    ((run_id, _),) = losses_in(store_in(results)).items()
    new, served = results.rename(tmp_path / "new"), []
    monkeypatch.setattr(ui.os, "execve", lambda _, command, env: served.extend(command))
    ui.serve([], [f"results_dir={new}"], 5000)
    assert store_in(new).uri in served
    assert (
        MlflowClient(store_in(new).uri).get_run(run_id).info.artifact_uri.startswith(new.as_uri())
    )
    assert [path.name for path in new.glob("*/.nodewise")] == [".nodewise"]


def test_a_run_that_comes_back_from_earlier_continues_its_own(results):
    folder, store = made(results / "a", "first", {1: 3.0}, status="running"), store_in(results)
    send_unsent(folder, store)
    ((first, _),) = losses_in(store).items()
    (aside := RunFolder(folder.earlier / "1")).root.mkdir(parents=True)
    folder.train.rename(aside.train)
    folder.config.rename(aside.config)
    # This one took over another's checkpoint, and so begins after step 0.
    send_unsent(made(folder.root, "second", {6: 2.0, 7: 1.0}), store)
    assert MlflowClient(store.uri).get_run(first).info.status == "KILLED"

    shutil.rmtree(folder.train)
    aside.train.rename(folder.train)
    write_steps(folder, {1: 3.0, 2: 2.5})
    send_unsent(folder, store)
    held = losses_in(store)
    assert held.pop(first) == ("a", [(1, 3.0), (2, 2.5)])
    assert [*held.values()] == [("a", [(6, 2.0), (7, 1.0)])]
    assert MlflowClient(store.uri).get_run(first).info.status == "RUNNING"


@pytest.mark.parametrize("redone", [{3: 2.1, 4: 1.9}, {3: 2.1, 4: 1.9, 5: 1.0}])
def test_steps_that_a_rollback_redid_have_their_new_values_once(redone, results):
    kept, store = {1: 3.0, 2: 2.5}, store_in(results)
    folder = made(results / "a", "a", kept | {3: 2.2, 4: 90.0}, status="running")
    send_unsent(folder, store)
    for losses in (kept, kept | redone):
        write_steps(folder, losses, time=50)
        send_unsent(folder, store)
    ((run_id, (_, held)),) = losses_in(store).items()
    assert held == [*(kept | redone).items()]
    assert MlflowClient(store.uri).get_run(run_id).data.metrics["train/loss"] == held[-1][1]
    assert SentLog(folder, store).unsent() == []
