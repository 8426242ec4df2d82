"""The jobs of one command: which there are, what each waits for, and which are still to do.

A job is a rule and a run. It knows nothing of Snakemake, which is told all of this.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from nodewise.core.config.experiment import FROM_THE_EXPORT
from nodewise.core.storage.cache import fingerprint
from nodewise.workflow.plan.members import Member
from nodewise.workflow.plan.plan import PREPARING, SERVES, Plan, most_trial_jobs, needs_sweep


@dataclass(eq=False)
class Run:
    member: Member
    parent: "Run | None"
    goals: frozenset[str]
    submission: Path
    force: bool = False
    with_tasks: bool = True
    # Whether its model or data is yet to be made, so that a job must make its plan.
    is_late: bool = False
    # For a late run this is provisional: it has the stand-in's model. None if data is lacking.
    plan: Plan | None = None
    # Its input files that a rule of the user's makes, as that rule spells them.
    generated: list[str] = field(default_factory=list)
    # Each job's declared output. That of a shared job lies in another run's folder.
    outputs: dict[str, Path] = field(default_factory=dict)
    todo: list[str] = field(default_factory=list)

    @functools.cached_property
    def final_stages(self) -> list[str]:
        has_tasks = self.with_tasks and "train" in self.goals and self.member.config.eval.tasks
        return [*sorted(self.goals), *["tasks"] * bool(has_tasks)]

    @property
    def is_done(self) -> bool:
        return not self.todo

    @property
    def targets(self) -> list[str]:
        """What tells two commands for the same work from two for different work."""
        if self.plan and not self.is_late:
            return self.plan.targets(self.goals)
        name = f"late-{fingerprint([self.member.lineage, self.final_stages])}"
        return [str(self.member.folder.markers / name)]

    def inputs(self, job: str) -> list[str]:
        """A job that is done waits for none that is not, as Snakemake would then run it again."""
        stage = job.partition("-")[0]
        prepared = ["plan", *PREPARING]
        trials, shards = ([j for j in self.todo if j.startswith(f"{rule}-")] for rule in SERVES)
        before = {
            "plan": ["digest"],
            **dict.fromkeys(("fetch", "doctor"), prepared[:1]),
            **dict.fromkeys(("shards", "convert"), prepared[:2]),
            "preprocess": [*prepared[:2], *shards],
            **dict.fromkeys(("trials", "scale"), prepared),
            "sweep": trials or prepared,
            "train": [*prepared, *["sweep"] * self.member.config.parallel.auto],
            "tasks": ["fetch", "convert", "train"],
        }.get(stage, [])
        own = (j for j in before if j in self.outputs and (job in self.todo or j not in self.todo))
        files = [str(self.outputs[each]) for each in own]
        if self.parent and stage in (("plan",) if self.is_late else ("train", "sweep", "trials")):
            files.append(str(self.parent.outputs["train"]))
        if stage == "preprocess" and self.plan and not (self.is_late or self.generated):
            files += _local_data(self.plan)
        # Snakemake deletes a temp() file once the jobs that name it are done.
        return files + self.generated * (stage not in ("fetch", "digest", "doctor"))


class Graph:
    """Gives the runs their jobs, one run after another. A job that two need is the first one's."""

    def __init__(self, on_slurm: bool) -> None:
        self.runs: dict[str, Run] = {}
        self._on_slurm = on_slurm
        self._shared: dict[str, Path] = {}

    def add(self, run: Run) -> None:
        self.runs[run.member.name] = run
        if run.is_late:
            self._add_late(run)
        else:
            self._add_planned(run)

    def _add_planned(self, run: Run) -> None:
        plan, markers = run.plan, run.member.folder.markers
        assert plan is not None
        sweeps = ["sweep"] * ("train" in run.goals and plan.sweep is not None)
        is_done = {*run.final_stages} <= {*plan.idle}
        for stage in dict.fromkeys([*PREPARING, *sweeps, *run.final_stages]):
            marker = plan.marker(stage)
            if not (is_done or stage in plan.idle):
                self._add_stage(run, stage, marker)
            elif stage not in PREPARING:
                run.outputs |= {stage: marker} if marker.exists() else {}
            elif (filled := markers / _name_when_cold(plan, stage)).exists():
                run.outputs[stage] = self._shared.setdefault(f"done {filled.name}", filled)
            elif shared := self._shared.get(f"done {filled.name}"):
                run.outputs[stage] = shared

    def _add_late(self, run: Run) -> None:
        """Its outputs are new with each command, so that all its jobs are run."""
        config, markers = run.member.stand_in, run.member.folder.markers
        sweeps = needs_sweep(config, run.goals)
        model = [config.value(key) for key in FROM_THE_EXPORT]
        # Runs with different parents share no job, so that a parent that fails holds up no other.
        common: list[object] = [run.parent and run.parent.member.name, model, config.train.engine]
        # Nor do those whose plans may fail apart, since a shared job waits for its owner's plan.
        rollouts = config.rollouts
        functions = rollouts and [rollouts.rewards, rollouts.judge_columns, rollouts.tools]
        common += [functions, config.eval.tasks, repr(config.method.teacher(config))]
        common += [sweeps and config.model_dump(mode="json", include={"sweep"})]
        work = {
            "preprocess": [config.data.model_dump(mode="json"), config.data_method],
            "convert": [config.model.init == "random" and not run.parent and config.seed],
        }
        if unread := run.plan and run.plan.unread:
            key = fingerprint([run.submission.name, list(map(str, unread))])
            self._add_stage(run, "digest", markers / f"digest-{key}")
        for stage in dict.fromkeys(["plan", *work, *["sweep"] * sweeps, *run.final_stages]):
            key = fingerprint([run.submission.name, common, work.get(stage)])
            self._add_stage(run, stage, markers / f"{stage}-{key}")

    def _add_stage(self, run: Run, stage: str, marker: Path) -> None:
        is_shared = stage in ("digest", *PREPARING)
        output = self._shared.setdefault(marker.name, marker) if is_shared else marker
        for rule in (rule for rule in SERVES if SERVES[rule] == stage and output == marker):
            for number in range(self._count(run, rule)):
                run.todo.append(job := f"{rule}-{number}")
                key = f"{fingerprint(run.submission.name)}_{number}"
                run.outputs[job] = run.member.folder.markers / f"{rule}-{key}"
        run.todo.append(stage)
        run.outputs[stage] = output

    def _count(self, run: Run, rule: str) -> int:
        """Of data that is yet to be made, the size is not known."""
        if rule == "shards":
            return run.plan.shard_jobs if run.plan else 0
        settings = run.member.config.sweep
        return run.plan.trial_jobs if run.plan else most_trial_jobs(settings, self._on_slurm)

    def outputs_of(self, stages: Collection[str]) -> list[str]:
        found = (path for r in self.runs.values() for s, path in r.outputs.items() if s in stages)
        return list(dict.fromkeys(map(str, found)))


def job_name(rule: str, key: str) -> str:
    """From the wildcard in its output."""
    return f"{rule}-{key.rpartition('_')[2]}" if rule in SERVES else rule


def _name_when_cold(plan: Plan, stage: str) -> str:
    """Of the marker that the stage got if it found the cache empty."""
    run = plan.run
    data = list({each.entry: each for each in (run.train_data, run.valid_data)}.values())
    models = list({model.key: model for model in run.models}.values())
    return plan.model_copy(update={"data": data, "models": models}).marker(stage).name


def _local_data(plan: Plan) -> list[str]:
    """Snakemake would take braces and angle brackets for placeholders."""
    paths = dict.fromkeys(source.path for source in plan.run.config.data.train)
    paths |= dict.fromkeys(source.path for source in plan.run.config.data.valid or ())
    return [p for p in paths if Path(p).is_absolute() and Path(p).exists() and not {*"{}<>"} & {*p}]
