"""The plan: everything that one invocation will do, decided and checked before it submits a job.

Jobs read a frozen copy of it, and never the user's config files.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from nodewise.analysis import study_records
from nodewise.analysis.lm_eval_scores import read_scores
from nodewise.cluster.launch_paths import LaunchPaths
from nodewise.cluster.slurm.resources import Resources
from nodewise.core.config.loader import with_values
from nodewise.core.config.schema import Config
from nodewise.core.config.sections.studies import Sweep
from nodewise.core.specs.data import DataSpec
from nodewise.core.specs.files import InputFile, Spec
from nodewise.core.specs.lm_eval_tasks import HarnessSpec, TaskSet
from nodewise.core.specs.model import ModelSpec
from nodewise.core.specs.run import RunSpec
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.run_folder import RunFolder
from nodewise.models.checkpoints.exports import awaits_merging, export_damage
from nodewise.workflow.plan import identity
from nodewise.workflow.plan.code_snapshot import Code
from nodewise.workflow.plan.scaling_points import ScaleSpec
from nodewise.workflow.plan.sweep_space import SweepSpec

STAGES = ("fetch", "preprocess", "convert", "train", "tasks", "sweep", "scale", "doctor")
PREPARING = STAGES[:3]
PLAN_FILE = "plan.json"
# The rules that have several numbered jobs, and the stage that each works for.
SERVES = {"trials": "sweep", "shards": "preprocess"}
# The CPU jobs that keep their work file by file, and so can be requeued.
READING = ("digest", "shards", "preprocess")
CPU_JOBS = (*READING, "convert")


def needs_sweep(config: Config, goals: Collection[str]) -> bool:
    """Under `parallel: auto`, training takes one to choose its layout."""
    return "sweep" in goals or ("train" in goals and config.parallel.auto)


def most_trial_jobs(settings: Sweep, on_slurm: bool) -> int:
    count = min(settings.concurrent, settings.trials)
    return count if on_slurm and count > 1 and not settings.only_times else 0


class Plan(Spec):
    # As `config.yaml` records it: pinned, but with the cluster's `auto`s left for the next site.
    recorded: Config
    run: RunSpec
    sweep: SweepSpec | None
    scale: ScaleSpec | None
    harness: HarnessSpec | None
    # What the cache lacked when the plan was made.
    task_data: TaskSet | None
    downloads: list[InputFile]
    data: list[DataSpec]
    models: list[ModelSpec]
    resources: dict[str, Resources]
    on_slurm: bool
    code: Code
    directory: Path
    submission: Path
    # In an experiment: the command's own submission, in which a stop is asked for.
    command: Path | None = None
    # Whether to train again, whatever the folder holds.
    force: bool = False
    # The stages that need no work. Snakemake may start their jobs all the same.
    idle: list[str] = []
    # How many jobs share the tokenising. With none, `preprocess` does it all.
    shard_jobs: int = 0

    @property
    def unread(self) -> list[Path]:
        """If there are any, the plan is provisional: a job must read them, and it is made again."""
        runs = [self.run, *(self.sweep.variants.values() if self.sweep else ())]
        return [*dict.fromkeys(path for run in runs for path in run.unread)]

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run.folder)

    @property
    def path(self) -> Path:
        return self.submission / PLAN_FILE

    @property
    def launch_paths(self) -> LaunchPaths:
        return LaunchPaths(
            self.code.copy_in, self.run.config.cache, self.submission, self.directory
        )

    @property
    def trial_jobs(self) -> int:
        """How many jobs share a quality sweep's trials. With none, the sweep's own runs them."""
        count = most_trial_jobs(self.run.config.sweep, self.on_slurm) if self.sweep else 0
        if self.sweep and self.sweep.is_finite:
            count = min(count, self.sweep.size)
        return count if count > 1 else 0

    def awaits_digests(self, goals: Collection[str]) -> bool:
        """Checking hosts and fetching store nothing under a run's keys."""
        return bool(self.unread and {*goals} - {"doctor", "fetch"})

    def is_on_nodes(self, stage: str) -> bool:
        """Whether the stage holds devices for long, and so must mind its time limit."""
        return stage in ("train", "tasks", "trials", "scale") or (
            stage == "sweep" and not self.trial_jobs
        )

    def with_idle_stages(self, goals: Collection[str]) -> "Plan":
        stages = dict.fromkeys(
            [*PREPARING, *["sweep"] * bool(self.sweep), *self.final_stages(goals)]
        )
        return self.model_copy(update={"idle": list(filter(self.is_done, stages))})

    def final_stages(self, goals: Collection[str]) -> list[str]:
        """The stages that must be done for these goals. Training includes its lm-eval tasks."""
        return [*goals, *["tasks"] * bool(self.harness and "train" in goals)]

    def targets(self, goals: Collection[str]) -> list[str]:
        """The marker files of these stages. They depend only on the config."""
        return sorted(str(self.marker(stage)) for stage in self.final_stages(goals))

    def marker(self, stage: str) -> Path:
        """The file that a stage's job writes last. It is named by the content of the results."""
        if stage == "digest" or stage.partition("-")[0] in SERVES:
            return self.submission / stage
        budget = [self.run.config.sweep.trials, self.run.config.sweep.device_hours]
        work: dict[str, Any] = {
            "fetch": [file.digest for file in self.downloads]
            + ([self.task_data.key] if self.task_data else []),
            "preprocess": [data.key for data in self.data],
            "convert": [model.key for model in self.models],
            "train": stage == "train" and identity.results_key(self.run),
            "tasks": self.harness and self.harness.identity,
            "sweep": self.sweep and [self.sweep.identity, *budget],
            "scale": self.scale and [self.scale.identity, self.scale.curves],
            "doctor": self.submission.name,
        }
        return self.folder.markers / f"{stage}-{fingerprint(work[stage])}"

    def with_winner(self) -> "Plan":
        """Under `parallel: auto`, once the sweep is done."""
        assert self.sweep is not None
        study = study_records.read_study(self.folder.sweep)
        assert study is not None
        chosen = study.ranking(study_records.read_trials(self.folder.sweep))[0].point | {
            "parallel.auto": False
        }
        run = self.run.model_copy(update={"config": with_values(self.run.config, chosen)})
        return self.model_copy(update={"run": run, "recorded": with_values(self.recorded, chosen)})

    @property
    def set_aside_marker(self) -> Path:
        """Under `force`, it keeps a requeued job from setting its own work aside."""
        return self.submission / "forced"

    @property
    def is_set_aside(self) -> bool:
        return self.set_aside_marker.exists()

    def is_done(self, stage: str) -> bool:
        lacking = {"fetch": self.downloads or self.task_data, "preprocess": self.data}
        if stage in PREPARING:
            return not lacking.get(stage, self.models)
        folder = self.folder
        if stage == "train" and self.force and not self.is_set_aside:
            return False
        if stage == "tasks":
            # Training that is still to do may replace the export.
            if not (self.harness and self.marker(stage).exists() and self.is_done("train")):
                return False
            return (
                scores := read_scores(folder)
            ) is not None and scores.identity == self.harness.identity
        results = {
            "train": (folder.export, folder.eval_metrics),
            "sweep": (folder.sweep.best,),
            "scale": (folder.scale.trials_csv,),
            "doctor": (),
        }
        if not (all(map(Path.exists, results[stage])) and self.marker(stage).exists()):
            return False
        return stage != "train" or not (export_damage(folder) or awaits_merging(folder))
