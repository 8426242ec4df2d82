"""What makes two configs the same run, so that one may resume or stand for the other."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from nodewise.core.config.schema import changed_results
from nodewise.core.config.sections.train import Train
from nodewise.core.learning_rate import last_stable_step
from nodewise.core.specs.run import Origin, RunSpec
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.checked_json import read_with_spare, write_with_spare
from nodewise.core.storage.checksums import Damaged
from nodewise.core.storage.run_folder import RunFolder
from nodewise.data.summary import read_summary
from nodewise.engines.registry import steps_of_epochs
from nodewise.errors import UserError
from nodewise.workflow.plan.inputs import KEYED_BY_CONTENT

LENGTH_KEYS = ("train.steps", "train.epochs", "train.decay_steps")
# These have identities of their own.
AFTER_TRAINING = ("eval.", "sweep.")

RunStatus = Literal["running", "finished", "failed", "stopped"]


class RunState(BaseModel):
    """`train/run.json`: which run the checkpoints and metrics beside it belong to."""

    format_version: int = 1
    id: str
    identity: dict[str, Any]
    decay_steps: int | None
    evaluation: str
    steps: int
    # The config's own words for the run's length, which `steps` and `decay_steps` follow from.
    length: list[float | None]
    status: RunStatus
    goodput: float | None = None
    origin: Origin | None = None
    # The step after which `evaluation` last changed.
    evaluation_changed_after: int = 0
    # The versions of the code that made its training and validation tokens.
    tokenising: tuple[int, int] = (1, 1)

    def save(self, folder: RunFolder) -> None:
        write_with_spare(folder.state, self.model_dump(mode="json"))


def read_state(folder: RunFolder) -> RunState | None:
    stored = read_with_spare(folder.state)
    if stored and stored.get("format_version", 1) > 1:
        raise UserError(f"{folder.state} was written by a later nodewise. Upgrade, or change name.")
    try:
        return RunState.model_validate(stored) if stored else None
    except ValidationError:
        # The first release's has no checksum.
        raise Damaged(folder.state, "is damaged. Restore it") from None


def training_identity(run: RunSpec) -> dict[str, Any]:
    """All that decides the weights, but for how long the run is.

    Every key of the class `result` counts unless it is left out here, so a new section needs no
    entry. A key at its default does not count, so a new key leaves stored runs as they are.
    """
    config = run.config
    settings = {
        key: to_jsonable_python(value)
        for key, value in changed_results(config).items()
        if key not in (*LENGTH_KEYS, *KEYED_BY_CONTENT)
        and not key.startswith(AFTER_TRAINING)
        and not config.is_idle(key)
    }
    if run.model.on_transformers:
        settings["model.backend"] = "transformers"
    if run.rewards:
        settings[f"{config.method.name}.rewards"] = run.reward_identity
    if run.tools:
        settings[f"{config.method.name}.tools"] = run.tool_identity
    if run.adapter:
        settings["lora.init"] = run.adapter_identity
    if run.teacher:
        settings["the teacher"] = run.teacher.key
    if run.origin:
        settings["train.resume_from"] = run.origin.key
    settings |= selection_identity(run)
    inputs = {"the model": run.model.key, "the training data": run.train_data.key}
    return inputs | {"seed": config.seed} | settings


def selection_identity(run: RunSpec) -> dict[str, Any]:
    """What decides a run's validation scores, if those decide its weights."""
    config = run.config
    if not config.train.seeks_best:
        return {}
    keys = ["eval.every", "eval.max_samples", *["eval.max_new_tokens"] * config.method.generates]
    return {"the validation data": run.valid_data.key} | {key: config.value(key) for key in keys}


def evaluation_identity(run: RunSpec) -> str:
    return fingerprint([run.valid_data.key, changed_results(run.config, "eval")])


def results_key(run: RunSpec) -> str:
    """Names a run's results without reading its data, which may not be tokenised yet."""
    return fingerprint([training_identity(run), length_keys(run), evaluation_identity(run)])


def length_keys(run: RunSpec) -> list[float | None]:
    return [run.config.value(key) for key in LENGTH_KEYS]


def carries_on(state: RunState, run: RunSpec, done: int) -> bool:
    """Whether `run` is the stored one, finished or with a checkpoint after step `done`."""
    train = run.config.train
    if state.identity != training_identity(run):
        return False
    if state.length == length_keys(run):
        return bool(done) or state.status == "finished"
    keeps_schedule = train.schedule == "constant" or train.decay_steps == state.decay_steps
    # A length in epochs may not be known yet, and is then taken to be long enough.
    keeps_schedule |= is_still_stable(state, run, train.decay_steps or train.steps, done)
    return keeps_schedule and 0 < done <= (train.steps or done)


def is_still_stable(state: RunState, run: RunSpec, decay: int | None, done: int) -> bool:
    """Whether step `done` is before the stored run's cool-down, and one that ends at `decay`."""
    train = run.config.train.model_copy(update={"decay_steps": None})
    starts = [last_stable_step(train, end) for end in (state.decay_steps, decay) if end]
    return bool(starts) and all(start is not None and 0 < done <= start for start in starts)


def total_steps(run: RunSpec) -> int:
    train = run.config.train
    if train.steps:
        return train.steps
    if not run.is_mcore:
        return steps_of_epochs(run)
    return steps_over(read_summary(run.train_data.entry).samples, train)


def steps_over(samples: float, train: Train) -> int:
    """Those of its epochs."""
    return max(1, math.ceil(round((train.epochs or 1) * samples / train.global_batch_size, 9)))


def decay_steps(run: RunSpec) -> int | None:
    train = run.config.train
    return None if train.schedule == "constant" else train.decay_steps or total_steps(run)
