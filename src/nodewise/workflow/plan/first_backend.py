"""A backend that is `auto` must not restart a run because its layout, or nodewise, has changed."""

import contextlib
from collections.abc import Callable
from typing import Any

from nodewise.core.config.loader import with_values
from nodewise.core.config.schema import KEYS, Config
from nodewise.core.specs.run import RunSpec
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError
from nodewise.models.checkpoints.folders import last_whole_step
from nodewise.models.valid_layouts import SHARDS_NO_WEIGHTS
from nodewise.workflow.plan import identity
from nodewise.workflow.plan.resumption import stored_runs


def on_its_first_backend(
    config: Config, run: RunSpec, resolve: Callable[[Config], RunSpec], force: bool
) -> RunSpec:
    """`run` is what `config` would be if it began now."""

    def under(stored: dict[str, Any]) -> RunSpec | None:
        backend = stored.get("model.backend", "megatron")
        if (backend == "transformers") == run.model.on_transformers:
            return run
        try:
            return resolve(with_values(config, {"model.backend": backend}))
        except UserError:
            return None

    def checked(found: RunSpec) -> RunSpec:
        if config.parallel.shard == "weights" and not found.model.on_transformers:
            raise UserError(SHARDS_NO_WEIGHTS)
        return found

    if not run.is_mcore:
        return run
    if run.origin:
        return checked(under(run.origin.identity) or run)
    for folder in [] if force else stored_runs(RunFolder(run.folder)):
        state = identity.read_state(folder)
        if state and (found := under(state.identity)) and carries_on_as_begun(folder, state, found):
            return checked(found)
    return run


def with_its_first_teacher(run: RunSpec, resolve: Callable[[Config], RunSpec]) -> RunSpec:
    """A teacher that began on transformers stays there, though Megatron could now run it."""
    if run.teacher is None or run.teacher.on_transformers:
        return run
    for folder in stored_runs(RunFolder(run.folder)):
        if not ((state := identity.read_state(folder)) and "the teacher" in state.identity):
            continue
        found = run
        if state.identity["the teacher"] != run.teacher.key:
            with contextlib.suppress(UserError):
                found = resolve(
                    with_values(run.config, {"distill.teacher_backend": "transformers"})
                )
        if carries_on_as_begun(folder, state, found):
            return found
    return run


def carries_on_as_begun(folder: RunFolder, state: identity.RunState, run: RunSpec) -> bool:
    """Whether `run` is the stored one, if a precision of `auto` is taken as it began."""
    key, config = "train.precision", run.config
    begun = state.identity.get(key, KEYS[key].default)
    same = with_values(config, {key: begun} if config.value(key) == "auto" else {})
    done = last_whole_step(folder.checkpoints)
    return identity.carries_on(state, run.model_copy(update={"config": same}), done)
