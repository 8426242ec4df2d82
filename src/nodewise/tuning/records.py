"""The files in which a sweep is recorded."""

import csv
import io
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from nodewise.config import yaml_text
from nodewise.config.loader import nested
from nodewise.storage.files import read_json, write_json, write_text
from nodewise.storage.run_folder import RunFolder


class Study(BaseModel):
    """`sweep/study.json`."""

    format_version: int = 1
    id: str
    identity: str
    objective: str
    status: Literal["running", "finished", "failed"] = "running"
    best: int | None = None

    @property
    def maximize(self) -> bool:
        return not self.objective.endswith("loss")

    def save(self, folder: RunFolder) -> None:
        write_json(folder.study, self.model_dump())


class Trial(BaseModel):
    """`sweep/trials/<number>/trial.json`. The states have Optuna's names."""

    number: int
    point: dict[str, Any]
    state: Literal["RUNNING", "COMPLETE", "FAIL"] = "RUNNING"
    value: float | None = None
    memory_gb: float | None = None
    reason: str = ""

    def place(self, folder: RunFolder) -> Path:
        return folder.trials / f"{self.number:04d}"

    def save(self, folder: RunFolder) -> None:
        write_json(self.place(folder) / "trial.json", self.model_dump())


def read_study(folder: RunFolder) -> Study | None:
    stored = read_json(folder.study)
    return Study.model_validate(stored) if stored else None


def read_trials(folder: RunFolder) -> list[Trial]:
    trials = [Trial.model_validate(read_json(file)) for file in folder.trials.glob("*/trial.json")]
    return sorted(trials, key=lambda trial: trial.number)


def write_results(folder: RunFolder, study: Study, trials: list[Trial]) -> None:
    """`trials.csv`, and `best.yaml` once a trial is complete."""
    keys = list(trials[0].point) if trials else []
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(["number", "state", "value", *keys, "memory_gb", "reason"])
    for trial in trials:
        point = (trial.point[key] for key in keys)
        table.writerow(
            [trial.number, trial.state, trial.value, *point, trial.memory_gb, trial.reason]
        )
    write_text(folder.trials_csv, text.getvalue())
    values = {trial.number: trial.value for trial in trials if trial.value is not None}
    if values:
        study.best = (max if study.maximize else min)(values, key=values.__getitem__)
        heading = f"# Trial {study.best}: {study.objective} = {values[study.best]:.6g}\n"
        write_text(
            folder.best,
            heading
            + yaml_text.dump(nested(next(t.point for t in trials if t.number == study.best))),
        )
    study.save(folder)
