"""Real Optuna and real training. Only the launcher is swapped, for ranks that start sooner."""

import csv

import pytest
from pytest import approx

from nodewise.analysis.study_records import read_trials
from nodewise.cluster.failures import LaunchFailed, from_exception
from nodewise.core.config import loader
from nodewise.core.storage.files import read_json
from nodewise.errors import NodewiseError, UserError
from nodewise.trainer.entrypoints.train import run_in_group
from nodewise.workflow import __main__
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.plan.make_plan import make_plan
from nodewise.workflow.sweeps import trial
from tests.support import runs
from tests.support.ranks import on_ranks


def _plan(values):
    return make_plan(runs.config_of(values), {"sweep"}, on_slurm=False)


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    def sweep(values, stop_at=None, stop_after=None):
        launched = []

        def launch(task, cluster, *_):
            if len(launched) == stop_at:
                if stop_after:
                    on_ranks(1, run_in_group, task.model_copy(update={"stop_after": stop_after}))
                raise KeyboardInterrupt
            launched.append(task)
            on_ranks(sum(cluster.ranks_per_node), run_in_group, task)

        monkeypatch.setattr(trial, "launch", launch)
        __main__.sweep(Job(plan := _plan(values), "sweep"))
        with plan.folder.sweep.trials_csv.open() as file:
            return plan.folder, list(csv.DictReader(file)), launched

    return sweep


def test_an_interrupted_study_resumes_and_its_best_feeds_a_run(values, sweep):
    values |= {"sweep.space": {"train.micro_batch_size": [1, 2, 3, 8]}, "sweep.steps": 3}
    runs.prepare(values)
    with pytest.raises(KeyboardInterrupt):
        sweep(values, stop_at=1)
    folder, rows, launched = sweep(values | {"cluster.time": "1h"})
    assert [row["state"] for row in rows] == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert len([task for task in launched if task.run.folder.name != "again"]) == 2
    complete = {row["train.micro_batch_size"]: float(row["value"]) for row in rows if row["value"]}
    assert sorted(complete) == ["1", "2", "8"]
    best = loader.load([values["results_dir"] / "given.yaml", folder.sweep.best])
    assert str(best.train.micro_batch_size) == max(complete, key=complete.get)
    assert sweep(values)[2] == []


def test_points_that_failed_for_the_clusters_sake_are_tried_again(
    values, sweep, monkeypatch, tmp_path
):
    values |= {"sweep.space": {"train.micro_batch_size": [8]}, "sweep.steps": 3}
    runs.prepare(values)

    def launch(*_):
        raise LaunchFailed(from_exception(ImportError("no torch")), tmp_path)

    monkeypatch.setattr(trial, "launch", launch)
    with pytest.raises(NodewiseError, match=r"no trial succeeded.*no torch"):
        __main__.sweep(Job(_plan(values), "sweep"))
    assert [row["state"] for row in sweep(values)[1]] == ["FAIL", "COMPLETE"]


def test_a_sweep_on_quality_may_vary_the_data_and_scores_what_a_run_would(values, sweep):
    space = {"train.lr": [1e-5, 5e-3], "data.max_length": [90, 300]}
    values |= {"sweep.space": space, "sweep.objective": "eval/loss", "train.steps": 4}
    for length in space["data.max_length"]:
        runs.prepare(values | {"data.max_length": length})
    folder, rows, _ = sweep(values)
    best = min(rows, key=lambda row: float(row["value"]))
    assert (len(rows), best["train.lr"]) == (4, "0.005")
    assert loader.load([values["results_dir"] / "given.yaml", folder.sweep.best]).train.lr == 5e-3
    same = values | {"train.lr": 5e-3, "data.max_length": int(best["data.max_length"])}
    run = runs.train(same, evaluate=True)
    assert float(best["value"]) == approx(read_json(run.evaluation("trained"))["loss"])

    _, rows, _ = sweep(values | {"train.steps": 2, "sweep.trials": 1})
    assert len(rows) == len(list(folder.earlier.glob("*/sweep/trials.csv"))) == 1


def test_an_interrupted_quality_trial_resumes_to_the_value_of_an_unbroken_one(values, sweep):
    values |= {"sweep.space": {"train.lr": [5e-3]}, "train.steps": 5, "train.save_every": 2}
    values |= {"sweep.objective": ["eval/loss", "throughput"]}
    runs.prepare(values)
    with pytest.raises(KeyboardInterrupt):
        sweep(values, stop_at=0, stop_after=3)
    assert [each.state for each in read_trials(_plan(values).folder.sweep)] == ["WAITING"]
    folder, (row,), (task,) = sweep(values)
    assert (row["state"], row["pareto"], task.done) == ("COMPLETE", "True", 2)
    assert not list(folder.sweep.trials.glob("*/train/checkpoints"))
    unbroken = runs.train(values | {"train.lr": 5e-3}, evaluate=True)
    assert float(row["eval/loss"]) == read_json(unbroken.evaluation("trained"))["loss"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"parallel.auto": True, "sweep.space": {"train.global_batch_size": [8, 16]}},
            "must not change what",
        ),
        ({"sweep.objective": "eval/loss"}, "needs a sweep.space"),
    ],
)
def test_layout_and_quality_are_not_mixed_up(keys, message, values):
    with pytest.raises(UserError, match=message):
        _plan(values | keys)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.lrr": [1]}, r"Did you mean train\.lr"),
        ({"train.lr": ["fast"]}, r"sweep\.space: train\.lr: must be a valid number"),
        ({"cluster.partition": ["a"]}, "cannot differ"),
        ({"train.precision": ["auto"]}, "cannot be auto"),
        ({"cluster.env": [{"HF_TOKEN": "x"}]}, "cannot hold a secret"),
        ({"train.lr": []}, r"sweep\.space"),
        ({"parallel.tensor": [3, 4]}, r"no point of sweep\.space can run.*Use 1 or 2"),
        ({"cluster.nodes": [2]}, "more nodes or devices"),
    ],
)
def test_a_space_that_cannot_work_is_refused_before_any_job(space, message, values):
    with pytest.raises(UserError, match=message):
        _plan(values | {"sweep.space": space})
