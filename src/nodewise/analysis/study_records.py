"""The files in which a sweep or a scaling study is recorded."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from nodewise.analysis.estimate.layouts import predict
from nodewise.analysis.estimate.scenario import Scenario
from nodewise.core.config import yaml_text
from nodewise.core.config.loader import nested
from nodewise.core.storage.csv_files import write_table
from nodewise.core.storage.files import read_stored, write_json, write_text
from nodewise.core.storage.run_folder import RunFolder, StudyFolder
from nodewise.errors import UserError

Point = dict[str, Any]
OUT_OF_MEMORY, DIVERGED, INTERRUPTED = "out of memory", "diverged", "interrupted"


class Standing(BaseModel):
    """A trial at one rung of a pruned sweep. Its figures are signed, so more is better."""

    step: int
    score: float
    # The score at the trial's end, if its trend were to hold.
    outlook: float


class Trial(BaseModel):
    """`trials/<number>/trial.json`. The states have Optuna's names."""

    number: int
    point: Point
    state: Literal["WAITING", "RUNNING", "COMPLETE", "PRUNED", "FAIL"] = "RUNNING"
    # The value of each objective. Throughput is the mean of `measurements`, one for each launch.
    values: dict[str, float] = {}
    measurements: list[float] = []
    # Under `sweep.seeds`: the values of each seed that has ended. `values` are their means.
    by_seed: dict[int, dict[str, float]] = {}
    # Under `sweep.prune`: one for each rung that the trial has reached.
    standings: list[Standing] = []
    memory_gb: float | None = None
    predicted_throughput: float | None = None
    predicted_memory_gb: float | None = None
    # The trial's few steps fitted in memory, but a step with the longest samples is predicted not
    # to.
    is_tight: bool = False
    reason: str = ""
    device_seconds: float = 0
    # The command and the job that ran the trial last, and the number of the sampler's proposal.
    submission: str = ""
    worker: str = ""
    asked: int | None = None

    @property
    def value(self) -> float | None:
        return next(iter(self.values.values()), None)

    @property
    def shown_values(self) -> str:
        return ", ".join(shown_value(name, value) for name, value in self.values.items())

    @property
    def is_open(self) -> bool:
        return self.state in ("WAITING", "RUNNING")

    def record_prediction(self, scenario: Scenario) -> None:
        """Stores the planner's prediction.

        It leaves out a CPU rank's memory, most of it Python's.
        """
        found = predict(scenario)
        self.predicted_throughput = found.tokens_per_s
        self.predicted_memory_gb = None if scenario.hardware.is_cpu else found.memory.total

    def run_folder(self, folder: StudyFolder) -> RunFolder:
        return RunFolder(folder.trials / f"{self.number:04d}")

    def run_folders(self, folder: StudyFolder) -> list[RunFolder]:
        """One for each seed that has begun. The first seed has the trial's own."""
        own = self.run_folder(folder)
        return [own, *map(RunFolder, sorted(own.root.glob("seed-*")))]

    def record(self, folder: StudyFolder) -> Path:
        return self.run_folder(folder).root / "trial.json"

    def save(self, folder: StudyFolder) -> None:
        write_json(self.record(folder), self.model_dump())

    def interrupt(self, study: "Study") -> None:
        """Fails a timing trial. One that trains to its end has checkpoints, and waits to resume."""
        self.state, self.reason = "FAIL" if study.only_times else "WAITING", INTERRUPTED

    def __str__(self) -> str:
        return ", ".join(f"{key}={short(value)}" for key, value in self.point.items())


class Study(BaseModel):
    """`study.json`."""

    format_version: int = 1
    id: str
    identity: str
    objectives: list[str]
    status: Literal["running", "finished", "failed"] = "running"
    best: int | None = None
    # The command that worked on the study last.
    submission: str = ""
    # How many points the planner left out, as too large for the device.
    too_large: int = 0
    is_over_budget: bool = False
    # Of a scaling study: the points of `strong` and of `weak`.
    curves: dict[str, list[Point]] = {}
    # The version of the code that made its trials' tokens.
    tokenising: int = 1
    # How many points the sampler has proposed, and by their numbers those that could not run. The
    # first release kept both in the journal, so None marks a study of it.
    asked: int | None = None
    passed_over: dict[int, Point] = {}
    # The trial whose model is in `export/`.
    exported: int | None = None
    # What `best.yaml` must set besides a point, for a run to be as the trial was.
    pinned: Point = {}

    @property
    def only_times(self) -> bool:
        return self.objectives == ["throughput"]

    def signed_values(self, trial: Trial) -> tuple[float, ...]:
        """The trial's objectives, with signs such that more is better in each."""
        return tuple(trial.values[name] * sign_of(name) for name in self.objectives)

    def ranking(self, trials: list[Trial]) -> list[Trial]:
        """The complete trials, by the first objective and then the others."""
        complete = [
            trial
            for trial in trials
            if trial.state == "COMPLETE" and not any(map(math.isnan, trial.values.values()))
        ]
        safe = [trial for trial in complete if not trial.is_tight]
        return sorted(safe or complete, key=self.signed_values, reverse=True)

    def pareto_front(self, trials: list[Trial]) -> list[Trial]:
        """The trials that no other beats in one objective without losing in another."""
        front: list[Trial] = []
        for trial in self.ranking(trials):
            own, others = self.signed_values(trial), map(self.signed_values, front)
            if not any(
                o != own and all(a >= b for a, b in zip(o, own, strict=True)) for o in others
            ):
                front.append(trial)
        return front

    def save(self, folder: StudyFolder) -> None:
        write_json(folder.study, self.model_dump())


def sign_of(objective: str) -> int:
    """The factor under which more of it is better."""
    return -1 if objective.endswith("loss") else 1


def shown_value(objective: str, value: float) -> str:
    return f"{value:,.0f} tokens/s" if objective == "throughput" else f"{objective} {value:.4g}"


def trial_at(point: Point, trials: list[Trial]) -> Trial | None:
    return next((trial for trial in reversed(trials) if trial.point == point), None)


def efficiency(study: Study, trials: list[Trial], trial: Trial) -> float | None:
    """In a scaling study: throughput for each node, over that on the fewest nodes that ran."""
    first = (trial_at(point, trials) for point in study.curves.get("strong", ()))
    base = next((each for each in first if each and each.value), None)
    if not (base and base.value and trial.value):
        return None
    return float(
        trial.value / trial.point["cluster.nodes"] / base.value * base.point["cluster.nodes"]
    )


def read_study(folder: StudyFolder) -> Study | None:
    def parse(stored: dict[str, Any]) -> Study:
        if stored["format_version"] > 1:
            raise UserError(
                f"{folder.study} was written by a later nodewise. Upgrade, or change name."
            )
        return Study.model_validate(stored)

    return read_stored(folder.study, parse, None)


def read_trials(folder: StudyFolder) -> list[Trial]:
    files = folder.trials.glob("*/trial.json")
    advice = "Restore it from a backup, or move its folder away to go on without that trial."
    trials = [read_stored(file, Trial.model_validate, None, advice) for file in files]
    return sorted(filter(None, trials), key=lambda trial: trial.number)


def write_results(folder: StudyFolder, study: Study, trials: list[Trial]) -> None:
    """`trials.csv`, and for a sweep `best.yaml` once a trial is complete."""
    keys = list(trials[0].point) if trials else []
    several, front = study.objectives if study.objectives[1:] else [], study.pareto_front(trials)
    more = [*several, "pareto"] if several else []
    rows: list[list[Any]] = [["number", "state", "value", *keys, *more, "memory_gb", "reason"]]
    for trial in trials:
        cells = [trial.point[key] for key in keys]
        cells += [*map(trial.values.get, several), trial in front] if several else []
        rows.append([trial.number, trial.state, trial.value, *cells, trial.memory_gb, trial.reason])
    write_table(folder.trials_csv, rows)
    if front and not study.curves:
        best, study.best = front[0], front[0].number
        values = ", ".join(f"{name} = {value:.6g}" for name, value in best.values.items())
        write_text(
            folder.best,
            f"# Trial {best.number}: {values}\n{yaml_text.dump(nested(study.pinned | best.point))}",
        )
    study.save(folder)


def short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
