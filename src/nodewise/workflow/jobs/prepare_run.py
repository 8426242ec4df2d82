"""Readies a run folder for a training job. Whatever no longer belongs is moved, never deleted."""

import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from nodewise.core.specs.run import RunSpec
from nodewise.core.specs.tasks import TrainTask
from nodewise.core.storage.files import read_lines, write_lines
from nodewise.core.storage.run_folder import RunFolder
from nodewise.models.checkpoints import folders
from nodewise.workflow.plan import identity
from nodewise.workflow.plan.identity import RunState


class PreparedRun(NamedTuple):
    task: TrainTask
    state: RunState
    notes: list[str]


def prepare_run(run: RunSpec) -> PreparedRun:
    """Decides where training starts, and sets outdated results aside.

    Call it with the run's lock.
    """
    folder, notes = RunFolder(run.folder), []
    state = RunState(
        id=uuid.uuid4().hex,
        identity=identity.training_identity(run),
        decay_steps=identity.decay_steps(run),
        evaluation=identity.evaluation_identity(run),
        steps=identity.total_steps(run),
        length=identity.length_keys(run),
        status="running",
    )
    for marker in folder.markers.glob("train-*"):
        marker.unlink()
    before, done = identity.read_state(folder), folders.last_whole_step(folder.checkpoints)
    outdated: list[Path] = []
    if changes := _why_start_afresh(before, state, done):
        # `train/` is moved last. If this job is killed before that, the next one starts afresh
        # again.
        everything = [folder.tasks, folder.export, folder.eval, folder.config]
        everything += [folder.provenance, folder.train]
        everything[:0] = [folder.report] if before else []
        if kept := set_aside(folder, everything):
            notes.append(f"Starting afresh: {changes}. The earlier run is kept in {kept}.")
        done = 0
    elif before:
        state.id = before.id
        if done < state.steps or before.steps != state.steps:
            outdated += [folder.export, folder.eval_metrics, *folder.eval.glob("trained.*")]
        if before.evaluation != state.evaluation:
            outdated = [path for path in outdated if path == folder.export] + [folder.eval]
        if folder.export in outdated:
            outdated.insert(0, folder.tasks)
        damaged = [step for step in folders.saved_steps(folder.checkpoints) if step > done]
        outdated += [folders.iteration_folder(folder.checkpoints, step) for step in damaged]
        notes += [f"The checkpoint of step {step} is damaged." for step in damaged]
        if kept := set_aside(folder, outdated):
            notes.append(f"Outdated results are kept in {kept}.")
        if 0 < done < state.steps:
            notes.append(f"Resuming after step {done}, in {run.config.train.precision}.")

    if done:
        folders.point_tracker(folder.checkpoints, done)
    else:
        (folder.checkpoints / folders.TRACKER).unlink(missing_ok=True)
    for path in [folder.metrics, *([folder.completions] if run.config.rollouts else [])]:
        write_lines(path, [line for line in read_lines(path) if line["step"] <= done])
    state.save(folder)
    models: tuple[Literal["base", "trained"], ...] = ("base", "trained")
    missing = [model for model in models if not folder.evaluation(model).exists()]
    return PreparedRun(
        TrainTask(run=run, steps=state.steps, done=done, evaluate=missing), state, notes
    )


def _why_start_afresh(before: RunState | None, now: RunState, done: int) -> str:
    if before is None:
        return "the folder holds results of unknown origin"
    keys = sorted(before.identity.keys() | now.identity.keys())
    if changed := [key for key in keys if before.identity.get(key) != now.identity.get(key)]:
        return f"{' and '.join(changed)} changed"
    if before.decay_steps != now.decay_steps:
        return (
            f"the learning rate now decays until step {now.decay_steps}, not {before.decay_steps}"
            " (a constant schedule, or a pinned train.decay_steps, lets a run be extended)"
        )
    if before.status == "finished" and not done:
        return "the finished run's checkpoints are gone"
    return f"the run is past step {now.steps} already" if done > now.steps else ""


def set_aside(folder: RunFolder, paths: Iterable[Path]) -> Path | None:
    """Move those of `paths` that exist into a new folder under `earlier/`."""
    present = [path for path in paths if path.exists()]
    if not present:
        return None
    kept = folder.earlier / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    for path in present:
        target = kept / path.relative_to(folder.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return kept
