"""Where everything lies in `results/<name>/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class StudyFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.study = root / "study.json"
        self.config = root / "config.yaml"
        self.journal = root / "optuna.journal"
        self.trials = root / "trials"
        self.trials_csv = root / "trials.csv"
        self.best = root / "best.yaml"
        self.export = root / "export"


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.yaml"
        self.provenance = root / "provenance.json"
        self.preflight = root / "preflight.json"
        self.links = root / "links.json"
        self.train = root / "train"
        self.state = self.train / "run.json"
        self.metrics = self.train / "metrics.jsonl"
        self.setup = self.train / "setup.json"
        self.attempts = self.train / "attempts.json"
        self.rollbacks = self.train / "rollbacks.json"
        # In a run under `earlier/`: it was trained again on request, and is not to be brought back.
        self.replaced = self.train / "replaced"
        self.completions = self.train / "completions.jsonl"
        self.checkpoints = self.train / "checkpoints"
        # What another framework's trainer writes. `checkpoints` then links to the whole ones.
        self.engine = self.train / "engine"
        self.export = root / "export"
        self.adapter = root / "adapter"
        # If another trainer's export holds adapters: the model with them, or why there is none.
        self.merged = root / "merged"
        self.not_merged = self.train / "not_merged.txt"
        self.export_manifest = root / "export.json"
        self.eval = root / "eval"
        self.eval_metrics = self.eval / "metrics.json"
        self.tasks = root / "tasks"
        self.scores = self.tasks / "scores.json"
        self.sweep, self.scale = self.study_of("sweep"), self.study_of("scale")
        self.report = root / "report.html"
        self.logs = root / "logs"
        self.controller_log = self.logs / "nodewise.log"
        self.earlier = root / "earlier"
        # Nothing in here is a result: locks, Snakemake's markers and what jobs were given.
        self.work = root / ".nodewise"
        self.markers = self.work / "done"
        self.submissions = self.work / "submissions"
        self.submitted = self.work / "submitted.json"
        # The lock of the process that sends MLflow a long backlog after the command has ended.
        self.catching_up = self.work / "locks" / "mlflow"
        # A host with a disk of its own uses `remote_folder` as the ranks' run folder. `copied_back`
        # is this host's copy of that.
        self.remote_folder = self.work / "stand-in"
        self.copied_back = self.work / "gathered"
        # This file names that host for as long as it may hold results that are not here.
        self.copy_back_pending = self.work / "ungathered.json"

    @property
    def model(self) -> Path:
        """The trained model, as far as the run has a whole one."""
        return self.merged if self.merged.exists() else self.export

    def earlier_runs(self) -> list["RunFolder"]:
        """Those under `earlier/`, the newest first."""
        return [RunFolder(root) for root in sorted(self.earlier.glob("*"), reverse=True)]

    def study_of(self, stage: str) -> StudyFolder:
        return StudyFolder(self.root / stage)

    def evaluation(self, model: str) -> Path:
        return self.eval / f"{model}.json"

    def lock(self, name: str) -> Path:
        return self.work / "locks" / name


class ExperimentFolder(RunFolder):
    """It has a run folder's config, report, logs and locks, and trains nothing itself."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.record = root / "experiment.json"
        self.runs = root / "runs"
        self.runs_csv = root / "runs.csv"
        self.comparison = root / "comparison.csv"
        # What a command prints of the comparison.
        self.verdict = self.work / "verdict.txt"


def format_main_metric(step: Mapping[str, Any]) -> str:
    """The figure to watch in a line of `metrics.jsonl`. GRPO's loss says nothing of progress."""
    reward = step.get("reward/mean")
    return f"loss {step['train/loss']:.4f}" if reward is None else f"reward {reward:.3f}"
