"""The train stage: it launches the ranks, and restarts them after a transient failure."""

import contextlib
import shutil
import time

from nodewise.analysis.estimate.run_setup import record_setup
from nodewise.cluster.failures import LaunchFailed
from nodewise.cluster.launch import launch
from nodewise.cluster.launchers.copy_back import copy_back_leftovers
from nodewise.cluster.launchers.remote import HostUnreachable
from nodewise.core.config.loader import to_yaml
from nodewise.core.specs.tasks import TrainTask
from nodewise.core.storage.files import (
    PRIVATE,
    VISIBLE_S,
    read_json,
    wait_for_file,
    write_json,
    write_text,
)
from nodewise.core.storage.lock import locked
from nodewise.data.reference_cache import stored_parts
from nodewise.engines.registry import check_layout, with_engine_command
from nodewise.errors import NodewiseError, without_log
from nodewise.models.checkpoints import folders
from nodewise.models.checkpoints.folders import last_whole_step
from nodewise.workflow.jobs import provenance
from nodewise.workflow.jobs.attempts import ROLLED_BACK, Attempt, AttemptLog, goodput
from nodewise.workflow.jobs.damage import mending
from nodewise.workflow.jobs.evaluate_export import converted_export, evaluate_export
from nodewise.workflow.jobs.faulty_nodes import how_to_avoid, leave_out
from nodewise.workflow.jobs.job import Job, JobInterrupted
from nodewise.workflow.jobs.merge_export import merge_export
from nodewise.workflow.jobs.prepare_run import prepare_run, replace_run, task_for_best_step
from nodewise.workflow.jobs.rollback import roll_back
from nodewise.workflow.jobs.status import Status
from nodewise.workflow.plan.checks import run_warnings
from nodewise.workflow.plan.identity import RunState, RunStatus

# The wait before a host that was lost is tried again.
_PAUSE_S = 20
_STATUSES: dict[str, RunStatus] = {
    "finished": "finished",
    "stopped": "stopped",
    ROLLED_BACK: "running",
}


def train(job: Job) -> None:
    mending(job, job.plan.run, lambda: _train(job))


def _train(job: Job) -> None:
    folder, started, restarts = job.plan.folder, job.started, 0
    job.saves = True
    if job.plan.run.config.parallel.auto:
        wait_for_file(job.plan.marker("sweep"), VISIBLE_S)
        job.plan = job.plan.with_winner()
        job.note(f"Training at {check_layout(job.plan.run)}.")
    with locked(folder.lock("train"), str(folder.train), wait=False):
        if job.plan.force and not job.plan.is_set_aside:
            _copy_back_leftovers(job, is_restart=False)
            if kept := replace_run(job.plan.run):
                job.note(f"Training again. The earlier run is kept in {kept}.")
            write_text(job.plan.set_aside_marker, "")
        while True:
            _copy_back_leftovers(job, is_restart=restarts > 0)
            task, state = _begin(job)
            attempt = Attempt(
                submission=job.plan.submission.name, after_step=task.done, started=started
            )
            attempt_log, outcome = AttemptLog(folder, attempt), "failed"
            job.on_tick, parts = attempt_log.update, stored_parts(task.run)
            try:
                _refuse_endless_requeues(job, attempt_log)
                _run(job, task)
                outcome = "finished"
                return
            except JobInterrupted:
                outcome = "stopped"
                raise job.interruption(_describe_saved(job)) from None
            except (LaunchFailed, HostUnreachable) as error:
                kind = error.failure.kind if isinstance(error, LaunchFailed) else "missing"
                if job.cause:
                    outcome = "stopped"
                    raise job.interruption(_describe_saved(job)) from None
                if isinstance(error, LaunchFailed) and (step := error.failure.step):
                    job.note(f"Rolling back. {roll_back(task, step, error.failure.message)}")
                    outcome = ROLLED_BACK
                    continue
                if kind == "damaged":
                    outcome, job.started = kind, time.time()
                    raise
                # A node that was never there is a mistake in the config, or for its owner to mend.
                if kind in ("user", "out_of_memory", "diverged", "error") or (
                    kind == "missing" and not restarts
                ):
                    raise
                outcome, restarts = kind, restarts + 1
                moved_on = last_whole_step(folder.checkpoints) > task.done
                earlier = 0 if moved_on else attempt_log.failures_here
                if isinstance(error, LaunchFailed) and kind == "hardware":
                    _after_hardware_fault(job, error, attempt_log, earlier)
                _before_restart(job, error, kind, earlier)
            finally:
                job.has_progressed |= outcome == ROLLED_BACK or _has_progressed(job, task)
                job.has_progressed |= stored_parts(task.run) > parts
                attempt_log.update(outcome)
                started, job.on_tick = time.time(), lambda: None
                _end(job, state, outcome)


def _copy_back_leftovers(job: Job, is_restart: bool) -> None:
    """This must precede `prepare_run`, which may give the folder to another run."""
    for left in range(job.plan.run.config.cluster.max_restarts * is_restart, -1, -1):
        try:
            for warning in copy_back_leftovers(job.plan.run):
                job.note(warning)
            return
        except HostUnreachable:
            if not left or job.cause:
                raise
            _pause(job)


def _begin(job: Job) -> tuple[TrainTask, RunState]:
    plan = job.plan
    task, state, notes = prepare_run(plan.run)
    write_text(plan.folder.config, to_yaml(plan.recorded), PRIVATE)
    notes += [f"Warning: {text}." for text in run_warnings(plan.run)]
    job.status.post(
        Status(
            doing="" if plan.run.is_mcore else plan.run.config.train.engine,
            metrics=plan.folder.metrics,
            after=task.done,
            steps=task.steps,
            notes=notes,
        )
    )
    return task, state


def _refuse_endless_requeues(job: Job, attempt_log: AttemptLog) -> None:
    """Slurm requeues a job whose node has died, and that job may be what kills its nodes."""
    if attempt_log.failures_here > job.plan.run.config.cluster.max_restarts:
        raise NodewiseError(
            f"the job was lost {attempt_log.failures_here} time(s) without getting past its"
            " checkpoint (cluster.max_restarts). The same command tries again."
        )


def _run(job: Job, task: TrainTask) -> None:
    plan, folder = job.plan, job.plan.folder
    if task.remaining or (task.evaluate and plan.run.is_mcore) or not folder.export.exists():
        task = with_engine_command(task)
        provenance.begin_segment(task, plan.code)
        if task.remaining:
            record_setup(task.run, task.done)
        _launch(job, task)
        if not job.cause and (last := task_for_best_step(task)):
            _launch(job, last)
    if not wait_for_file(folder.export, 0 if job.cause else VISIBLE_S):
        raise job.interruption()
    merge_export(job)
    if not plan.run.validates:
        write_json(folder.eval_metrics, {"not_evaluated": "data.valid_share is 0"})
        shutil.rmtree(folder.copied_back, ignore_errors=True)
        return
    if task.evaluate and not plan.run.is_mcore and (reason := evaluate_export(job)):
        write_json(folder.eval_metrics, {"not_evaluated": reason})
        return
    files = {model: folder.evaluation(model) for model in ("base", "trained")}
    if missing := [file for file in files.values() if not wait_for_file(file, VISIBLE_S)]:
        raise NodewiseError(f"the ranks have ended, but {missing[0]} is not to be seen here.")
    metrics = {model: read_json(file) for model, file in files.items()}
    write_json(folder.eval_metrics, metrics)
    shutil.rmtree(folder.copied_back, ignore_errors=True)


def _launch(job: Job, task: TrainTask) -> None:
    with contextlib.ExitStack() as stack:
        final, is_exported = task.final_weights, job.plan.folder.export.exists()
        if final and is_exported and task.run.is_mcore and not folders.is_whole(final):
            # The run's checkpoints have been deleted, and its export is to be evaluated anew.
            entry = stack.enter_context(converted_export(job, task.run))
            task = task.model_copy(update={"final_weights": folders.weights_of(entry)})
        launch(task, task.run.config.cluster, job.plan.launch_paths, job.log("train"), job)


def _after_hardware_fault(job: Job, error: LaunchFailed, log: AttemptLog, earlier: int) -> None:
    """Returns if the node is to get another try, since a restart clears some faults."""
    may_restart = earlier < job.plan.run.config.cluster.max_restarts
    is_left_out = may_restart and leave_out(job, error)
    node = job.left_out or error.failure.host
    is_repeated = log.blame(node, is_left_out) and earlier
    if is_left_out:
        raise job.interruption(_describe_saved(job))
    if is_repeated or not may_restart:
        why = "It failed twice, and the job has no spare node"
        if not may_restart:
            why = "The job has no restart left (cluster.max_restarts)"
        error.args = (f"{error}\n{why}. {how_to_avoid(job, node)}",)
        raise error


def _before_restart(job: Job, error: Exception, kind: str, earlier: int) -> None:
    most = job.plan.run.config.cluster.max_restarts
    if earlier >= most:
        limit = f"\nIt was restarted {most} time(s) from this checkpoint (cluster.max_restarts)."
        error.args = (f"{error}{limit if most else ''}",)
        raise error
    cause = without_log(error)
    job.note(f"{time.strftime('%T')} Restarting, because {cause}")
    if kind == "missing" and job.can_requeue:
        job.cause = "lost node"
        raise job.interruption(_describe_saved(job))
    if kind == "missing":
        _pause(job)


def _pause(job: Job) -> None:
    for _ in range(_PAUSE_S):
        time.sleep(1)
        if job.cause:
            break
        job.tick()


def _has_progressed(job: Job, task: TrainTask) -> bool:
    folder = job.plan.folder
    evaluated = any(folder.evaluation(model).exists() for model in task.evaluate)
    return evaluated or last_whole_step(folder.checkpoints) > task.done


def _describe_saved(job: Job) -> str:
    step = last_whole_step(job.plan.folder.checkpoints)
    return f", with step {step} saved" if step else ""


def _end(job: Job, state: RunState, outcome: str) -> None:
    state.status = _STATUSES.get(outcome, "failed")
    state.goodput = goodput(job.plan.folder)
    # On a full disk, a failure to save the state must not hide the ranks' error about the disk.
    try:
        state.save(job.plan.folder)
    except OSError:
        if outcome == "finished":
            raise
