"""Whether a config goes on with a stored run, and what it sets aside if not. It only reads."""

from pathlib import Path

from nodewise.core.config import yaml_text
from nodewise.core.specs.run import RunSpec
from nodewise.core.storage.files import last_lines
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError
from nodewise.models.checkpoints.exports import export_damage
from nodewise.models.checkpoints.folders import iteration_folder, last_whole_step, saved_steps
from nodewise.workflow.plan import identity
from nodewise.workflow.plan.inputs import KEYED_BY_CONTENT

# What an identity holds by content, with the keys that may be behind a change, and else the files.
_BY_CONTENT = {
    "the model": (("model.",), "the files of model.path"),
    "the teacher": (("distill.",), "the files of distill.teacher"),
    "the training data": (("data.", "model.tokenizer"), "the files of data.train or the tokenizer"),
    "the validation data": (("data.", "model.tokenizer"), "its files or the tokenizer"),
}


def stored_runs(folder: RunFolder) -> list[RunFolder]:
    """The folder's own, and then those under `earlier/`, the newest first."""
    earlier = folder.earlier_runs()
    return [
        folder,
        *(kept for kept in earlier if kept.state.exists() and not kept.replaced.exists()),
    ]


def why_start_afresh(folder: RunFolder, run: RunSpec) -> str:
    """Why the run in the folder is not this one. Empty if it is."""
    if (before := identity.read_state(folder)) is None:
        return "the folder holds results of unknown origin"
    now = identity.training_identity(run)
    keys = sorted(before.identity.keys() | now.keys())
    if changed := [key for key in keys if before.identity.get(key) != now.get(key)]:
        return f"{' and '.join(_with_cause(key, folder, run) for key in changed)} changed"
    train, done = run.config.train, last_whole_step(folder.checkpoints)
    steps = before.steps if before.length == identity.length_keys(run) else _steps_if_known(run)
    decay = None if train.schedule == "constant" else train.decay_steps or steps
    if before.decay_steps != decay and not identity.is_still_stable(before, run, decay, done):
        return (
            f"{_length_key(before, run)} changed, so the learning rate no longer decays until step"
            f" {before.decay_steps} ({_how_to_extend(folder, before, run, decay)})"
        )
    if steps and done > steps:
        return f"{_length_key(before, run)} changed, and the run is past step {steps} already"
    if run.is_mcore and before.tokenising[0] != run.train_data.tokenising:
        return "the run's tokens were made by another version of nodewise"
    if done or before.status != "finished":
        return ""
    if not folder.export.exists() or steps != before.steps:
        return "the finished run's checkpoints are gone"
    if damage := export_damage(folder):
        return f"{damage.path} {damage.fault}, and the finished run's checkpoints are gone"
    return ""


def _how_to_extend(
    folder: RunFolder, before: identity.RunState, run: RunSpec, decay: int | None
) -> str:
    if run.config.train.schedule != "wsd" or not run.is_mcore:
        return "a constant schedule, or a pinned train.decay_steps, lets a run be extended"
    saved = saved_steps(folder.checkpoints)
    if stable := [step for step in saved if identity.is_still_stable(before, run, decay, step)]:
        kept = iteration_folder(folder.checkpoints, stable[-1])
        return f"a run of another name can go on from train.resume_from: {kept}"
    return "it has no checkpoint from before both cool-downs"


def steps_held(folder: RunFolder) -> int:
    """How many steps would have to be trained again without it."""
    state = identity.read_state(folder)
    if state and folder.export.exists():
        return last_step_of(folder, state)
    return last_whole_step(folder.checkpoints)


def last_step_of(folder: RunFolder, state: identity.RunState) -> int:
    """Of a run that has ended, which early stopping may have done before `state.steps`."""
    lines = last_lines(folder.metrics) if "train.early_stopping" in state.identity else []
    return int(lines[-1]["step"]) if lines else state.steps


def run_to_restore(run: RunSpec) -> RunFolder | None:
    """Of the runs under `earlier/`, the one that this config goes furthest on with.

    None if the folder's own run gets as far.
    """
    own, *earlier = stored_runs(RunFolder(run.folder))
    if not (same := [kept for kept in earlier if not why_start_afresh(kept, run)]):
        return None
    furthest = max(same, key=steps_held)
    to_beat = 0 if why_start_afresh(own, run) else steps_held(own)
    return furthest if steps_held(furthest) > to_beat else None


def what_is_set_aside(run: RunSpec, force: bool = False) -> list[str]:
    """To be said before anything is submitted."""
    folder, lines = RunFolder(run.folder), []
    if force:
        steps, kept = steps_held(folder), f"They will be kept in {folder.earlier}."
        return [f"This trains the {steps:,} step(s) of `{run.config.name}` again. {kept}"][:steps]
    if (why := why_start_afresh(folder, run)) and (steps := steps_held(folder)):
        lines.append(
            f"Warning: this sets aside the {steps:,} step(s) that `{run.config.name}` has trained,"
            f" as {why}. They will be kept in {folder.earlier}, and undoing the change brings them"
            " back. To have both runs side by side, change name."
        )
    if found := run_to_restore(run):
        lines.append(f"This brings back the {steps_held(found):,} step(s) in {found.root}.")
    return lines


def _steps_if_known(run: RunSpec) -> int | None:
    """Epochs become steps only once the data is here."""
    data = run.train_data
    needed = [data.entry] if run.is_mcore else [file.path for file in data.files]
    is_known = run.config.train.steps or all(map(Path.exists, needed))
    return identity.total_steps(run) if is_known else None


def _length_key(before: identity.RunState, run: RunSpec) -> str:
    values = zip(identity.LENGTH_KEYS, before.length, identity.length_keys(run), strict=True)
    return " and ".join(key for key, then, now in values if then != now)


def _with_cause(name: str, folder: RunFolder, run: RunSpec) -> str:
    if name not in _BY_CONTENT:
        return name
    try:
        then = yaml_text.read(folder.config)[0]
    except UserError:
        return name
    now, (prefixes, files) = run.config.model_dump(mode="json"), _BY_CONTENT[name]
    keys = [
        key
        for key in sorted(KEYED_BY_CONTENT)
        for section, _, own in [key.partition(".")]
        if key.startswith(prefixes)
        and then.get(section, {}).get(own, now[section][own]) != now[section][own]
    ]
    return f"{name} ({', '.join(keys) or files})"
