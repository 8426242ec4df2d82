"""The Snakefile's one object. It answers the rules' questions, and attends the run."""

import atexit
import contextlib
import shlex
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

from nodewise.config import loader
from nodewise.config.schema import Config
from nodewise.errors import NodewiseError, exit_on_error
from nodewise.launch.resources import Resources
from nodewise.pipeline import summary
from nodewise.pipeline.code import DEMO_CONFIG, copy_code
from nodewise.pipeline.invocation import PLAN_KEY, give_jobs_only, read_invocation
from nodewise.pipeline.plan import STAGES, Plan, make_plan
from nodewise.pipeline.progress import showing_progress
from nodewise.pipeline.status import reported_error
from nodewise.storage.files import write_text
from nodewise.storage.lock import locked
from nodewise.tracking.follower import catch_up, following
from nodewise.tracking.ledger import Store


def load_config(files: Sequence[Path], overrides: Sequence[str]) -> Config:
    """The demo stands in only where there is no file at all."""
    return loader.load(files or [DEMO_CONFIG], overrides)


class Controller:
    def __init__(self, plan: Plan, goals: Collection[str] = (), workflow: Any = None) -> None:
        self.plan, self._goals, self._workflow = plan, goals, workflow
        self._store = Store.of(plan.recorded, plan.directory)
        self._attending = contextlib.ExitStack()

    @classmethod
    def of(cls, workflow: Any, config: dict[str, Any]) -> Self:
        plan = None
        if PLAN_KEY in config:
            plan = Plan.model_validate_json(Path(config[PLAN_KEY]).read_text(encoding="utf-8"))
            if not workflow.is_main_process:
                return cls(plan)
        asked = read_invocation(workflow)
        with exit_on_error():
            if plan is None:
                settings = load_config(asked.config_files, asked.overrides)
                plan = make_plan(settings, asked.goals, asked.on_slurm, not asked.executes)
            controller = cls(plan, asked.goals, workflow)
            for stage in STAGES:
                if not plan.is_done(stage):
                    plan.marker(stage).unlink(missing_ok=True)
            if asked.executes:
                controller.report_if_done()
        return controller

    def report_if_done(self) -> bool:
        """Snakemake calls no handler when it has nothing to do."""
        if not all(self.plan.is_done(goal) for goal in self._goals):
            return False
        catch_up(self.plan.folder, self._store)
        if "train" in self._goals:
            print(summary.nothing_to_rerun(self.plan))
        self._print_results()
        return True

    def marker(self, stage: str) -> str:
        return str(self.plan.marker(stage))

    def after(self, *stages: str) -> list[str]:
        """What is in the cache already needs no job, and so no wait in the queue."""
        return [self.marker(stage) for stage in stages if not self.plan.is_done(stage)]

    def log(self, stage: str) -> str:
        return str(self.plan.folder.logs / f"{stage}.log")

    def resources(self, stage: str) -> Resources:
        return self.plan.resources[stage]

    def command(self, stage: str) -> str:
        module = ["-P", "-m", "nodewise.pipeline.stages", stage, str(self.plan.path)]
        code = shlex.quote(str(self.plan.code.copy_in))
        return f'PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}" ' + shlex.join(
            [sys.executable, *module]
        )

    def start(self) -> None:
        plan, attend = self.plan, self._attending.enter_context
        # Ctrl-C ends Snakemake without a call to either closing handler.
        atexit.register(self._attending.close)
        with exit_on_error():
            attend(locked(plan.folder.lock("controller"), str(plan.folder.root), wait=False))
            copy_code(plan.code)
            # The config may hold secrets, in `cluster.env` or `tracking.uri`.
            plan.submission.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_text(plan.path, plan.model_dump_json(indent=2))
            give_jobs_only(plan.path, self._workflow)
            attend(following(plan.folder, self._store))
            queued = plan.run.config.cluster.launcher == "slurm"
            attend(showing_progress(plan.submission, "waiting for Slurm" if queued else ""))

    def succeed(self) -> None:
        self._attending.close()
        self._print_results()

    def fail(self, snakemake_log: Any) -> None:
        self._attending.close()
        logs = snakemake_log if isinstance(snakemake_log, list) else [snakemake_log]
        with exit_on_error():
            raise reported_error(self.plan.submission) or NodewiseError(
                "a job ended without saying why: it was refused, cancelled, or out of time or"
                " memory. The same command resumes from the last checkpoint."
                f"\nLogs: {', '.join(map(str, [*logs, self.plan.folder.logs]))}"
            )

    def _print_results(self) -> None:
        if "sweep" in self._goals and self.plan.is_done("sweep"):
            print(summary.sweep_summary(self.plan))
        if "train" in self._goals and self.plan.is_done("train"):
            print(summary.run_summary(self.plan))
