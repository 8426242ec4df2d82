"""Everything that uses Snakemake's internals: its command line, its jobs' config, and polling."""

import asyncio
import contextlib
import io
import json
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodewise.cluster.slurm import commands
from nodewise.core.storage.files import wait_for_file, write_json
from nodewise.errors import NodewiseError
from nodewise.workflow.plan.plan import STAGES

# A Snakemake config with this key names a finished plan, and nothing else is read.
PLAN_KEY = "nodewise_plan"
_EAGER_POLLS = 5


@dataclass(frozen=True)
class Invocation:
    config_files: list[Path]
    overrides: list[str]
    goals: set[str]
    targets: set[str]
    on_slurm: bool
    executes: bool

    @property
    def with_tasks(self) -> bool:
        """Whether to run lm-eval's tasks. The target `train` stops before them."""
        return bool(self.targets & {"all", "tasks"})


def snakemake_arguments(command_line: list[str]) -> Any:
    """Snakemake's parsed arguments, with the profiles applied."""
    return _parse(command_line)[1]


def execute(command_line: list[str]) -> bool:
    from snakemake.cli import args_to_api

    parser, arguments = _parse(command_line)
    return bool(args_to_api(arguments, parser))


def _parse(command_line: list[str]) -> Any:
    """Parses the arguments, and hides the line about profiles that Snakemake prints each time."""
    from snakemake.cli import parse_args

    with contextlib.redirect_stderr(io.StringIO()):
        return parse_args(command_line)


def read_invocation(workflow: Any) -> Invocation:
    """What Snakemake was asked to do, from its command line.

    Snakemake reads the Snakefile before it takes note of its executor and its targets.
    """
    arguments = snakemake_arguments(sys.argv[1:])
    targets = set(map(str, arguments.targets)) or {"all"}
    named = {"train" if target in ("all", "tasks") else target for target in targets}
    looks_only = (
        "dryrun",
        "lint",
        "dag",
        "rulegraph",
        "list_rules",
        "list_target_rules",
        "summary",
    )
    return Invocation(
        config_files=[Path(file) for file in workflow.config_settings.configfiles],
        overrides=[f"{k}={json.dumps(v)}" for k, v in workflow.config_settings.config.items()],
        goals=(named & set(STAGES)) or {"train"},
        targets=targets,
        on_slurm=arguments.executor == "slurm",
        executes=not any(getattr(arguments, option) for option in looks_only),
    )


def write_plan_pointer(plan_file: Path, folder: Path) -> Path:
    """Writes a Snakemake config file that holds only the plan's path."""
    write_json(pointer := folder / "snakemake.json", {PLAN_KEY: str(plan_file)})
    return pointer


def give_jobs_frozen_plan(plan_file: Path, workflow: Any) -> None:
    """Gives jobs the plan in place of the user's config files.

    A job's Snakemake would otherwise parse those files again, as they are when the job starts.
    """
    workflow.config_settings.configfiles = [write_plan_pointer(plan_file, plan_file.parent)]


def slurm_job_name(workflow: Any) -> str | None:
    """The name that all of this invocation's Slurm jobs get."""
    return getattr(workflow.scheduler._executor, "run_uuid", None)


def notice_vanished_jobs(workflow: Any) -> None:
    """Makes the Slurm plugin report a job that has left the queue.

    By itself it waits for ever for a job that was pre-empted or lost its node without being
    requeued, and for one that Slurm has forgotten.
    """
    executor, name, suspects = workflow.scheduler._executor, slurm_job_name(workflow), set[str]()
    if name is None:
        return
    check = executor.check_active_jobs

    async def check_active_jobs(jobs: list[Any]) -> AsyncIterator[Any]:
        active = [job async for job in check(jobs)]
        absent = set[str]()
        with contextlib.suppress(NodewiseError):
            queued = {job.id for job in commands.jobs_named(name)} if active else set()
            absent = {str(job.external_jobid) for job in active} - queued
        # A job that has only just ended is left for the plugin to report, at its next poll.
        gone = absent & suspects
        suspects.clear()
        suspects.update(absent)
        if absent:
            executor.next_seconds_between_status_checks = 2
        for job in active:
            if str(job.external_jobid) not in gone:
                yield job
            elif all(wait_for_file(Path(marker), 0) for marker in job.job.output):
                executor.report_job_success(job)
            else:
                executor.report_job_error(job, msg="The job has left Slurm's queue. ")

    executor.check_active_jobs = check_active_jobs


def poll_early_on_change(workflow: Any, get_state: Callable[[], object]) -> None:
    """Makes the Slurm plugin poll a few extra times whenever `get_state()` changes.

    By itself it polls ever more rarely, down to every three minutes. That is kind to the scheduler,
    but the user would wait as long to learn that a job has ended.
    """
    executor, known, eager = workflow.scheduler._executor, get_state(), 0

    async def sleep() -> None:
        nonlocal known, eager
        seconds, eager = (
            2 if eager else executor.next_seconds_between_status_checks,
            max(0, eager - 1),
        )
        deadline = time.monotonic() + seconds
        while executor.wait and time.monotonic() < deadline:
            await asyncio.sleep(0.3)
            with contextlib.suppress(OSError, ValueError):
                if (now := get_state()) != known:
                    known, eager, deadline = now, _EAGER_POLLS, min(deadline, time.monotonic() + 1)

    if slurm_job_name(workflow):
        executor.sleep = sleep
