"""Experiments in a real SQLite store."""

import math
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from nodewise.analysis.tracking import backlog
from nodewise.analysis.tracking.sending import send_backlog
from nodewise.analysis.tracking.sent import TrackingStore
from nodewise.cli import ui
from nodewise.core.storage.csv_files import write_table
from nodewise.core.storage.files import append_line, write_text
from nodewise.core.storage.run_folder import RunFolder
from tests.analysis.tracking.made_folders import (
    RATE,
    losses_in,
    made,
    made_experiment,
    runs_in,
    send_unsent,
    store_in,
    tree_in,
    with_sweep,
    write_steps,
)

_HEADER = [RATE, "stage", "metric", "n", "mean", "std", "ci_low", "ci_high"]


def _ids(store):
    return {name: run.info.run_id for name, run in runs_in(store).items()}


def test_an_experiment_is_a_parent_whose_runs_follow_its_matrix(results):
    folder, store = made_experiment(results / "e", [0.1, 0.2], [1], "running"), store_in(results)
    stages = "stages: {rl: {cluster: {env: {HF_TOKEN: hf_secret}}}}\n"
    write_text(folder.config, folder.config.read_text() + stages)
    send_unsent(folder, store)
    assert tree_in(store) == [("", "e"), ("e", "rl: lr=0.1"), ("e", "rl: lr=0.2"), ("e", "sft")]
    parent, before = runs_in(store)["e"], _ids(store)
    assert (parent.info.status, parent.data.params["matrix.seed"]) == ("RUNNING", "[1]")
    assert b"hf_secret" not in store.database.read_bytes()

    send_unsent(made_experiment(folder.root, [0.1], [1, 2], "stopped"), store)
    left = "rl-0.2-1 (left the experiment)"
    names = [left, "rl: seed=1", "rl: seed=2", "sft: seed=1", "sft: seed=2"]
    assert tree_in(store) == [("", "e"), *(("e", name) for name in names)]
    after = runs_in(store)
    kept = {"e": "e", "sft": "sft: seed=1", "rl: lr=0.1": "rl: seed=1", "rl: lr=0.2": left}
    assert {old: after[new].info.run_id for old, new in kept.items()} == before
    assert (after["e"].info.status, after["e"].data.tags["now.matrix.seed"]) == ("KILLED", "[1, 2]")
    tags = after["rl: seed=2"].data.tags
    assert (tags["starts_from"], tags[f"matrix.{RATE}"]) == ("sft: seed=2", "0.1")
    assert [after[name].data.tags["nodewise.member"] for name in names[:2]] == ["left", "current"]


@pytest.mark.parametrize("can_delete", [True, False])
def test_the_parent_has_the_latest_comparison_and_no_figure_of_an_earlier(
    can_delete, results, monkeypatch
):
    folder, store = made_experiment(results / "e", [0.1], [1]), store_in(results)
    rows = [["", "sft", "eval/loss", 1, 2.5, "", "", ""], ["a/b", "rl", "eval/pass@4", 1, 9]]
    write_table(folder.comparison, [_HEADER, *rows])
    write_text(folder.runs_csv, "runs")
    write_text(folder.report, "report")
    send_unsent(folder, store)
    old = {f"comparison/rl/eval/pass_at_4/{f}/lr a_b": v for f, v in (("n", 1), ("mean", 9))}
    sft = {"comparison/sft/eval/loss/n": 1, "comparison/sft/eval/loss/mean": 2.5}
    assert runs_in(store)["e"].data.metrics == old | sft

    if not can_delete:
        monkeypatch.setattr(TrackingStore, "sqlite", None)
    write_table(folder.comparison, [_HEADER, ["", "sft", "eval/loss", 2, 2.0, 0.5, -1.5, 5.5]])
    send_unsent(folder, store)
    parent, client = runs_in(store)["e"], MlflowClient(store.uri)
    figures = zip(_HEADER[3:], [2, 2.0, 0.5, -1.5, 5.5], strict=True)
    wanted = {f"comparison/sft/eval/loss/{name}": value for name, value in figures}
    wanted |= {} if can_delete else dict.fromkeys(old, math.nan)
    assert parent.data.metrics == pytest.approx(wanted, nan_ok=True)
    for path in (folder.comparison, folder.runs_csv, folder.report):
        stored = Path(client.download_artifacts(parent.info.run_id, path.name))
        assert stored.read_text() == path.read_text()


def test_a_member_run_by_itself_shares_its_run_and_the_lock(results, empty_database):
    results.mkdir()
    shutil.copyfile(empty_database, (store := store_in(results)).database)
    folder = made_experiment(results / "e", [0.1], [1])
    member = RunFolder(folder.runs / "sft-1")
    assert store_in(folder.runs) == store
    send_unsent(member, store)
    assert tree_in(store) == [("", "e"), ("e", "sft")]
    send_unsent(folder, store)
    write_steps(member, {1: 0.0, 2: 0.5})
    send_unsent(member, store)
    held = [("e", []), ("rl", [(1, 1.0)]), ("sft", [(1, 0.0), (2, 0.5)])]
    assert sorted(losses_in(store).values()) == held
    assert [*results.rglob(".mlflow.lock")] == [results / ".mlflow.lock"]
    assert backlog.Backlog(folder, store).unsent() == []


def test_a_rebuilt_store_has_every_member_with_its_sweep_and_earlier_runs(results, capsys):
    folder, store = made_experiment(results / "e", [0.1], [1]), store_in(results)
    member = with_sweep(RunFolder(folder.runs / "rl-0.1-1"))
    made(member.earlier / "1", "old", {1: 5.0})
    made(folder.runs / "gone", "gone", {1: 6.0})
    made(results / "alone", "alone", {})
    send_unsent(folder, store)
    names = ["gone (left the experiment)", "rl", "rl (earlier)", "rl sweep", "sft"]
    tree = [("", "alone"), ("", "e"), *(("e", name) for name in names), ("rl sweep", "seed=1")]
    assert tree_in(store) == tree
    before = sorted(losses_in(store).values())

    store.database.write_bytes(b"no database" * 999)
    send_unsent(RunFolder(folder.runs / "sft-1"), store)
    assert f"rebuilt from the run folders in {results}," in capsys.readouterr().out
    assert (tree_in(store), sorted(losses_in(store).values())) == (tree, before)


def test_a_copied_experiment_gets_runs_of_its_own_and_a_moved_one_does_not(results, tmp_path):
    folder, store = made_experiment(results / "e", [0.1], [1]), store_in(results)
    send_unsent(folder, store)
    before = _ids(store)
    send_unsent(RunFolder(shutil.copytree(folder.root, results / "copy")), store)
    send_unsent(moved := RunFolder(folder.root.rename(results / "moved")), store)
    members = [(parent, name) for parent in ("copy", "moved") for name in ("rl", "sft")]
    assert tree_in(store) == [("", "copy"), ("", "moved"), *members]
    assert MlflowClient(store.uri).get_run(before["e"]).info.run_name == "moved"

    send_unsent(RunFolder((moved.root / "runs" / "sft-1").rename(results / "out")), store)
    assert MlflowClient(store.uri).get_run(before["sft"]).info.run_name == "out"
    assert ("", "out") in (tree := tree_in(store))

    new = shutil.copytree(results, tmp_path / "new")
    send_unsent(RunFolder(new / "copy"), store_in(new))
    assert tree_in(store_in(new)) == tree


def test_a_poll_reads_only_the_members_that_run_or_have_changed(results, monkeypatch):
    folder, store = made_experiment(results / "e", [0.1, 0.2], [1]), store_in(results)
    running = made(folder.runs / "rl-0.1-1", "r", {1: 1.0}, status="running")
    waiting, read = backlog.Backlog(folder, store), []
    for _ in range(2):
        send_backlog(waiting, checks=False)
    tracked_runs = backlog.tracked_runs
    monkeypatch.setattr(
        backlog, "tracked_runs", lambda f, m: read.append(f.root.name) or tracked_runs(f, m)
    )
    append_line(running.metrics, {"step": 2, "time": 9.0, "train/loss": 0.5})
    send_backlog(waiting, checks=False)
    assert read == ["e", "rl-0.1-1"]
    assert runs_in(store)["rl: lr=0.1"].data.metrics["train/loss"] == 0.5

    made(folder.runs / "sft-1", "runs-sft-1", {1: 0.0}, status="failed")
    made_experiment(folder.root, [0.1, 0.2], [1, 2])
    send_backlog(waiting, checks=False)
    assert runs_in(store)["sft: seed=1"].info.status == "FAILED"
    assert "rl: lr=0.2, seed=1" in runs_in(store)


def test_the_ui_is_opened_on_the_table_of_training_runs(results, monkeypatch, capsys):
    send_unsent(made(results / "a", "a", {}), store_in(results))
    send_unsent(made(results / "b", "b", {}, "second"), store_in(results, "second"))
    monkeypatch.setattr(ui.os, "execve", lambda *_: None)
    ui.serve([], [f"results_dir={results}", "tracking.experiment=second"], 5001)
    address = "http://127.0.0.1:5001/#/experiments/2/runs?workflowType=machine_learning"
    assert capsys.readouterr().out == f"MLflow: {address}\n"
