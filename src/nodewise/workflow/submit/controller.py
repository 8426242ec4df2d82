"""The Snakefile's one object: it gives the rules their files and commands, and starts the run."""

import atexit
import contextlib
import shlex
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar, Self

from nodewise.analysis.report.page import write_report
from nodewise.analysis.tracking.follower import sync_to_mlflow, syncing_to_mlflow
from nodewise.analysis.tracking.sent import TrackingStore
from nodewise.cluster.preflight.report import doctor_report
from nodewise.cluster.slurm.resources import Resources
from nodewise.core.garbage_collection import collect_rarely
from nodewise.core.storage.disk_space import require_space
from nodewise.core.storage.files import write_text
from nodewise.core.storage.lock import locked
from nodewise.errors import NodewiseError, UserError, exit_on_error
from nodewise.workflow.jobs.liveness import Submission
from nodewise.workflow.jobs.status import (
    Status,
    StatusFile,
    read_statuses,
    reported_error,
    stop_request,
)
from nodewise.workflow.plan.checks import run_warnings
from nodewise.workflow.plan.code_snapshot import copy_code
from nodewise.workflow.plan.plan import STAGES, Plan
from nodewise.workflow.submit import summary
from nodewise.workflow.submit.progress import showing_progress
from nodewise.workflow.submit.resume import load_config, plan_or_attach
from nodewise.workflow.submit.snakemake_api import (
    PLAN_KEY,
    give_jobs_frozen_plan,
    notice_vanished_jobs,
    poll_early_on_change,
    read_invocation,
    slurm_job_name,
)
from nodewise.workflow.submit.terminal import handle_terminal_signals
from nodewise.workflow.sweeps.trial_store import close_abandoned_study

_PREPARING = ("fetch", "preprocess", "convert")


class Controller:
    # `--detach` sets this in the background process. It is called once the run has started.
    on_start: ClassVar[Callable[[], None] | None] = None

    def __init__(self, plan: Plan, goals: Collection[str] = (), workflow: Any = None) -> None:
        self.plan, self._goals, self._workflow = plan, goals, workflow
        self._store = TrackingStore.of(plan.recorded, plan.directory)
        self._exit_stack = contextlib.ExitStack()

    @classmethod
    def of(cls, workflow: Any, config: dict[str, Any]) -> Self:
        collect_rarely()
        plan = None
        if PLAN_KEY in config:
            plan = Plan.model_validate_json(Path(config[PLAN_KEY]).read_text(encoding="utf-8"))
            if not workflow.is_main_process:
                # The job's leader handles this signal. The job's own Snakemake must not die of it
                # first.
                signal.signal(signal.SIGUSR1, signal.SIG_IGN)
                return cls(plan)
        invocation = read_invocation(workflow)
        with exit_on_error():
            if plan is None:
                settings = load_config(
                    invocation.config_files, invocation.overrides, invocation.goals
                )
                plan = plan_or_attach(
                    settings,
                    invocation.goals,
                    invocation.on_slurm,
                    not invocation.executes,
                    with_tasks=invocation.with_tasks,
                )
                summary.say_what_is_set_aside(plan, invocation.goals)
            if "tasks" in invocation.targets and plan.harness is None:
                raise UserError("there are no tasks to run. Name some in eval.tasks.")
            controller = cls(plan, invocation.goals, workflow)
            for stage in STAGES:
                if not plan.is_done(stage):
                    plan.marker(stage).unlink(missing_ok=True)
            if invocation.executes:
                controller.report_if_done()
        return controller

    def report_if_done(self) -> bool:
        """Prints the results if all is done, since Snakemake then calls no handler."""
        if not all(self.plan.is_done(goal) for goal in self.plan.final_stages(self._goals)):
            return False
        if not self.plan.folder.report.exists() and (warning := write_report(self.plan.folder)):
            print(warning, file=sys.stderr)
        sync_to_mlflow(self.plan.folder, self._store)
        if "train" in self._goals:
            print(summary.nothing_to_rerun(self.plan))
        self._print_results()
        return True

    def marker(self, stage: str) -> str:
        return str(self.plan.marker(stage))

    def everything(self) -> list[str]:
        return [*map(self.marker, self.plan.final_stages(["train"]))]

    def after(self, *stages: str) -> list[str]:
        """The markers of the stages still to do.

        A cached one needs no job, and no wait in the queue.
        """
        return [self.marker(stage) for stage in stages if not self.plan.is_done(stage)]

    def prepared(self) -> list[str]:
        return self.after(*_PREPARING)

    def before_training(self) -> list[str]:
        if self.plan.is_done("train"):
            return []
        is_auto = self.plan.run.config.parallel.auto
        return self.after(*_PREPARING, *["sweep"] * (is_auto and bool(self.plan.sweep)))

    def before_sweep(self) -> list[str]:
        count = 0 if self.plan.is_done("sweep") else self.plan.trial_jobs
        jobs = [self.marker(f"trials-{number}") for number in range(count)]
        return jobs or self.prepared()

    def is_local(self, stage: str) -> bool:
        return not self.plan.is_on_nodes(stage)

    def log(self, stage: str) -> str:
        return str(self.plan.folder.logs / f"{stage}.log")

    def resources(self, stage: str) -> Resources:
        only_concludes = stage == "sweep" and self.is_local(stage)
        return {"mem_mb": 2048} if only_concludes else self.plan.resources[stage]

    def command(self, stage: str) -> str:
        module = ["-P", "-m", self.plan.code.leader, stage, str(self.plan.path)]
        code = shlex.quote(str(self.plan.code.copy_in))
        path = f'PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        # The controlling process handles Ctrl-C and a hang-up, so the job ignores them.
        return f"trap '' INT HUP USR1; {path} exec {shlex.join([sys.executable, *module])}"

    def trial_command(self, wildcards: Any) -> str:
        return self.command(f"trials-{wildcards.job}")

    def start(self) -> None:
        plan, enter = self.plan, self._exit_stack.enter_context
        # Snakemake can end without a call to either closing handler.
        atexit.register(self._exit_stack.close)
        with exit_on_error():
            enter(locked(plan.folder.lock("controller"), str(plan.folder.root), wait=False))
            copy_code(plan.code)
            # The config may hold secrets, in `cluster.env` or `tracking.uri`.
            plan.submission.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_text(plan.path, plan.model_dump_json(indent=2))
            give_jobs_frozen_plan(plan.path, self._workflow)
            submission = Submission(
                folder=plan.submission,
                targets=plan.targets(self._goals),
                is_detached=Controller.on_start is not None,
                slurm_name=slurm_job_name(self._workflow),
            )
            submission.save(plan.folder)
            enter(handle_terminal_signals(plan.folder, submission))
            notice_vanished_jobs(self._workflow)
            poll_early_on_change(self._workflow, self._job_state)
            if Controller.on_start:
                Controller.on_start()
            enter(syncing_to_mlflow(plan.folder, self._store))
            self._exit_stack.callback(close_abandoned_study, plan)
            if "train" in self._goals and not plan.is_done("train"):
                notes = [f"Warning: {text}." for text in run_warnings(plan.run)]
                StatusFile(plan.submission, "plan").post(Status(notes=notes, ended=True))
            queued = plan.run.config.cluster.launcher == "slurm"
            enter(showing_progress(plan.submission, "waiting for Slurm" if queued else ""))

    def _job_state(self) -> object:
        """A value that changes when a job is about to end."""
        submission = self.plan.submission
        return stop_request(submission), sum(status.ended for status in read_statuses(submission))

    def succeed(self) -> None:
        self._exit_stack.close()
        with exit_on_error():
            self._print_results()

    def fail(self, snakemake_log: Any) -> None:
        self._exit_stack.close()
        logs = snakemake_log if isinstance(snakemake_log, list) else [snakemake_log]
        with exit_on_error():
            if error := reported_error(self.plan.submission):
                raise error
            require_space(self.plan.folder.root, self.plan.run.config.cache)
            if stop_request(self.plan.submission):
                raise NodewiseError(
                    "stopped as asked, and no job is left. The same command carries on."
                )
            raise NodewiseError(
                "a job ended without saying why: it was refused, cancelled, pre-empted, or out of"
                " time or memory. The same command resumes from the last checkpoint."
                f"\nLogs: {', '.join(map(str, [*logs, self.plan.folder.logs]))}"
            )

    def _print_results(self) -> None:
        if "sweep" in self._goals and self.plan.is_done("sweep"):
            print(summary.sweep_summary(self.plan))
        if "scale" in self._goals and self.plan.is_done("scale"):
            print(summary.scale_summary(self.plan))
        if "doctor" in self._goals:
            print(doctor_report(self.plan.folder))
        if "train" in self._goals and self.plan.is_done("train"):
            print(summary.run_summary(self.plan))
