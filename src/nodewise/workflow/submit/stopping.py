"""Stops a run, wherever its parts are, and waits until none is left."""

import time
from collections.abc import Sequence

from nodewise.cluster.slurm import commands
from nodewise.cluster.slurm.commands import QueuedJob
from nodewise.core.storage.run_folder import RunFolder
from nodewise.workflow.jobs import liveness
from nodewise.workflow.jobs.status import request_stop

# How long a job may take to obey `--now` before Slurm is asked to kill it.
_NOW_S = 10


def cancel_waiting_jobs(jobs: Sequence[QueuedJob]) -> None:
    commands.cancel([job.id for job in jobs if job.state not in ("RUNNING", "COMPLETING")])


def stop(run: RunFolder, now: bool) -> bool:
    """Stops the run, and returns whether there was anything to stop."""
    submission, started, was_alive = liveness.last_submission(run), time.monotonic(), False
    while submission:
        jobs = liveness.slurm_jobs(submission)
        if not liveness.is_alive(run, submission, jobs):
            break
        if not was_alive:
            request_stop(submission.folder, now)
        was_alive, waited = True, time.monotonic() - started
        cancel_waiting_jobs(jobs)
        if now and waited > _NOW_S:
            commands.cancel([job.id for job in jobs])
        time.sleep(min(10, 1 + waited / 10) if jobs else 0.3)
    return was_alive
