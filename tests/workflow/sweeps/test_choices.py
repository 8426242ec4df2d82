"""Which trials a sweep runs. The ranks are replaced by a script of how fast each point is."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodewise.analysis.estimate.calibration import scenario_of
from nodewise.analysis.estimate.layouts import predict
from nodewise.analysis.study_records import Study, Trial, read_study, read_trials
from nodewise.cluster.failures import LaunchFailed, from_exception
from nodewise.core.storage.files import write_text
from nodewise.errors import Diverged, UserError
from nodewise.workflow import __main__
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.submit.resume import load_experiment, plan_or_attach, refuse_own_best
from nodewise.workflow.sweeps import trial as trial_module
from nodewise.workflow.sweeps.trial_store import TrialStore, close_abandoned_study
from tests.support import runs
from tests.support.sweeps import in_optuna, sweep

MICRO = "train.micro_batch_size"
RATES = {"train.lr": {"low": 1e-6, "high": 1, "log": True}}


def test_the_default_space_is_every_valid_layout_once_and_keeps_the_batch(scripted):
    plan, _ = scripted()
    _, trials = sweep(plan({"cluster.devices_per_node": 4, "sweep.trials": 99}))
    # Two KV heads allow TP 1 or 2. A rank's share of the batch of 8 bounds its micro-batch.
    largest = {(1, 1): 2, (2, 1): 4, (1, 2): 4, (2, 2): 8, (1, 4): 8}
    expected = [(m, *sizes) for sizes, most in largest.items() for m in (1, 2, 4, 8) if m <= most]
    assert sorted(tuple(trial.point.values()) for trial in trials) == sorted(expected)


def test_a_restarted_seeded_study_proposes_new_points(scripted):
    plan, launched = scripted()
    keys = {"sweep.space": RATES | {MICRO: {"low": 1, "high": 8}}, "sweep.objective": "train/loss"}
    for count in (3, 6):
        sweep(plan(keys | {"sweep.trials": count}))
    assert len({config.train.lr for config in launched}) == len(launched) == 6
    assert {config.train.micro_batch_size for config in launched} <= {1, 2, 4, 8}


@pytest.mark.parametrize("at", [0, 900, -40, None])
def test_a_damaged_or_lost_journal_is_made_anew_from_the_trials(at, scripted):
    plan, launched = scripted()
    keys = {"sweep.space": RATES | {MICRO: [1, 2]}, "sweep.objective": "train/loss"}
    sweep(first := plan(keys | {"sweep.trials": 3}))
    journal = first.folder.sweep.journal
    content = bytearray(journal.read_bytes())
    journal.unlink()
    if at is not None:
        content[at : at + 40 or None] = bytes(40)
        journal.write_bytes(content)
    _, trials = sweep(plan(keys | {"sweep.trials": 5}))
    assert len({config.train.lr for config in launched}) == len(launched) == 5
    told = in_optuna(first.folder.sweep)
    assert [each.value for each in told.trials] == [trial.value for trial in trials]
    assert len([*journal.parent.glob("*.damaged-*")]) == (at is not None)


def test_a_slow_trial_is_pruned_and_a_lucky_one_does_not_win(scripted):
    speeds = {8: iter([100, 100]), 4: iter([104, 88]), 2: iter([50]), 1: iter([80])}
    plan, launched = scripted(lambda config: next(speeds[config.train.micro_batch_size]))
    study, trials = sweep(made := plan({"sweep.space": {MICRO: [1, 2, 4, 8]}}))
    assert [config.train.micro_batch_size for config in launched] == [8, 4, 2, 1, 4, 8]
    assert [trial.state for trial in trials] == ["COMPLETE", "COMPLETE", "PRUNED", "COMPLETE"]
    assert runs.column(trials[2].run_folder(made.folder.sweep), "step") == [1, 2, 3]
    assert (study.best, trials[1].value) == (0, 96)


def test_once_a_trial_has_shown_the_device_what_cannot_fit_is_not_tried(scripted):
    # Of this device's memory, 13 MB are left for tensors.
    plan, launched = scripted(device={"host": "n", "device": "NVIDIA A30", "memory_gb": 1.0125})
    keys = {"cluster.accelerator": "cuda", "train.global_batch_size": 256, "sweep.trials": 99}
    study, trials = sweep(plan(keys | {"sweep.space": {MICRO: [1, 2, 128, 256]}}))
    assert sorted(trial.point[MICRO] for trial in trials[1:]) == [1, 2]
    assert (launched[0].train.micro_batch_size, study.too_large) == (256, 2)


def test_a_budget_in_device_hours_holds_and_can_be_raised(scripted, monkeypatch):
    now = [0.0]

    def an_hour(config):
        now[0] += 3600
        return 1.0

    monkeypatch.setattr(trial_module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    plan, launched = scripted(an_hour)
    keys = {"sweep.space": RATES, "sweep.objective": "train/loss", "cluster.devices_per_node": 2}
    assert sweep(first := plan(keys | {"sweep.device_hours": 7}))[0].is_over_budget
    assert len(launched) == 3
    sweep(second := plan(keys | {"sweep.device_hours": 10}))
    assert len(launched) == 5
    assert first.marker("sweep") != second.marker("sweep")


def test_concurrent_jobs_lose_no_result_and_leave_a_slow_trial_alone(scripted):
    others_are_done, first = threading.Event(), threading.Lock()

    def speed(config):
        if first.acquire(blocking=False):
            assert others_are_done.wait(120)
        time.sleep(random.random() / 50)
        return 1.0

    make, launched = scripted(speed)
    plan = make({"sweep.space": RATES, "sweep.objective": "train/loss", "sweep.trials": 12})
    with ThreadPoolExecutor(4) as threads:
        slow = threads.submit(__main__.trials, Job(plan, "trials-0"))
        while not launched:
            time.sleep(0.05)
        list(threads.map(__main__.trials, [Job(plan, f"trials-{n}") for n in (1, 2, 3)]))
        states = [trial.state for trial in read_trials(plan.folder.sweep)]
        others_are_done.set()
        slow.result()
    assert states == ["RUNNING"] + ["COMPLETE"] * 11
    study, trials = sweep(plan)
    assert sorted(trial.value for trial in trials) == sorted({c.train.lr for c in launched})
    assert trials[study.best].value == min(config.train.lr for config in launched)
    assert len(plan.folder.sweep.trials_csv.read_text().splitlines()) == 1 + len(launched) == 13


@pytest.mark.parametrize(
    ("objective", "state"), [("throughput", "FAIL"), ("train/loss", "WAITING")]
)
def test_after_a_kill_no_trial_stays_running(objective, state, scripted):
    make, _ = scripted()
    keys = {"sweep.space": {MICRO: [1]}, "sweep.objective": objective}
    store = TrialStore(plan := make(keys), "sweep")
    with store.running_trials(print), store.transaction() as (_, trials):
        store.add(trials, {MICRO: 1})
    close_abandoned_study(plan)
    assert [trial.state for trial in read_trials(store.folder)] == [state]
    assert read_study(store.folder).status == "failed"

    # With the controlling process killed too, the next command does the same.
    store.take(trials[0])
    assert [trial.state for trial in sweep(make(keys))[1]] == ["FAIL"] * (state == "FAIL") + [
        "COMPLETE"
    ]


def test_the_front_holds_what_no_other_trial_beats_in_every_objective():
    study = Study(id="", identity="", objectives=["eval/loss", "throughput"])
    pairs = [(2, 10), (1, 5), (2, 9), (3, 20), (3, 10)]
    trials = [
        Trial(
            number=n,
            point={},
            state="COMPLETE",
            values=dict(zip(study.objectives, pair, strict=True)),
        )
        for n, pair in enumerate(pairs)
    ]
    assert [trial.number for trial in study.pareto_front(trials)] == [1, 0, 3]


def test_a_layout_sweep_is_not_redone_for_another_learning_rate(scripted):
    plan, _ = scripted()
    changes = ({}, {"train.lr": 1e-3, "parallel.auto": True}, {"train.global_batch_size": 16})
    first, same, other = (plan(change).marker("sweep") for change in changes)
    assert first == same != other


def test_a_quality_sweep_is_not_redone_for_another_layout(scripted):
    plan, _ = scripted()
    keys, layout = {"sweep.space": RATES}, {"cluster.mem": "8G", MICRO: 2}
    for objective, is_same in (("eval/loss", True), (["eval/loss", "throughput"], False)):
        before, after = (
            plan(keys | {"sweep.objective": objective} | more) for more in ({}, layout)
        )
        assert (before.marker("sweep") == after.marker("sweep")) == is_same


def test_the_default_space_drops_what_suits_only_the_configs_layout(scripted):
    keys = runs.layout(pipeline=2, parallel__stage_layers=[3, 1])
    spec = scripted()[0](keys).sweep
    assert {p["parallel.pipeline"] for p in spec.grid() if not spec.why_invalid(p)} == {1, 2}


def test_the_same_command_retries_a_lost_trial_once_more_but_not_one_that_diverged(
    scripted, values
):
    faults = {4: [OSError("uncorrectable ECC error")], 2: [Diverged("nan")]}

    def speed(config):
        if waiting := faults.get(config.train.micro_batch_size):
            raise LaunchFailed(from_exception(waiting.pop()), config.results_dir)
        return config.train.micro_batch_size

    _, launched = scripted(speed)
    config = runs.config_of(values | {"sweep.space": {MICRO: [1, 2, 4]}})
    for _ in range(3):
        if not (plan := plan_or_attach(config, {"sweep"}, False, False)).is_done("sweep"):
            study, trials = sweep(plan)
            write_text(plan.marker("sweep"), "")
    assert [each.train.micro_batch_size for each in launched] == [4, 2, 1, 4]
    assert trials[study.best].point == {MICRO: 4}


def test_a_trial_that_only_just_fits_on_uneven_samples_does_not_win(scripted, values):
    run = runs.prepare(
        values | {"cluster.accelerator": "cuda", MICRO: 8, "train.cuda_graphs": False}
    )
    room = predict(scenario_of(run)).memory.total / 1.05
    device = {"host": "n", "device": "NVIDIA A30", "memory_gb": 1 + room / 0.98}
    plan, _ = scripted(lambda config: 100 + config.train.micro_batch_size, device)
    keys = {
        "cluster.accelerator": "cuda",
        "sweep.space": {MICRO: [2, 8]},
        "train.cuda_graphs": False,
    }
    study, trials = sweep(plan(keys))
    assert [(trial.value, trial.is_tight) for trial in trials] == [(108, True), (102, False)]
    assert study.best == 1


def test_a_sweep_is_refused_the_best_yaml_that_it_would_replace(scripted, values):
    sweep(plan := scripted()[0]({"sweep.space": {"train.lr": [1e-3]}}))
    files = [runs.write_config(values["results_dir"] / "base.yaml", values), plan.folder.sweep.best]
    refuse_own_best(experiment := load_experiment(files, []), files, {"train"})
    assert experiment.config.train.lr == 1e-3
    for overrides, goal in ((["parallel=auto"], "train"), ([], "sweep")):
        with pytest.raises(UserError, match="Use a copy of it"):
            refuse_own_best(load_experiment(files, overrides), files, {goal})
