"""`train.resume_from`: the checkpoint of another run, from which this one goes on."""

import re
from collections.abc import Iterator

from nodewise.core.config.schema import KEYS, Config
from nodewise.core.learning_rate import last_stable_step
from nodewise.core.rollbacks import Rollbacks, batch_of
from nodewise.core.specs.run import Origin, RunSpec
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.files import read_json
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError
from nodewise.models.checkpoints import folders

# The optimizer's state and the data position mean something else if one of these changes.
_MUST_STAY = (
    *("train.engine", "train.method", "train.precision", "train.last_layers"),
    *("train.freeze", "train.global_batch_size"),
    *("lora.rank", "lora.alpha", "lora.targets", "lora.train_whole"),
)


def resolve_origin(config: Config) -> Origin | None:
    if (path := config.train.resume_from) is None or config.train.engine != "mcore":
        return None
    own = RunFolder(config.results_dir / config.name)
    if path.is_relative_to(own.train):
        raise UserError(
            f"train.resume_from: {path} is a result of the run `{config.name}`, which this config"
            " would replace. Give the new run another name."
        )
    if not folders.is_whole(path):
        # The other run may have pruned it since this one took its copy.
        for folder in (own, *own.earlier_runs()):
            known = read_json(folder.state, {}).get("origin")
            if known and (origin := Origin.model_validate(known)).checkpoint == path:
                return origin
    source = RunFolder(path.parent.parent.parent)
    name, state = re.fullmatch(r"iter_(\d+)", path.name), read_json(source.state)
    if not (name and state and path.is_dir()):
        saved = folders.saved_steps(path.parent)
        hint = f" It has saved steps {', '.join(map(str, saved))}." if state and saved else ""
        raise UserError(
            f"train.resume_from: {path} is not a checkpoint within a run's folder, such as"
            f" results/NAME/train/checkpoints/iter_0000050.{hint} For weights alone, use"
            " model.path."
        )
    if not folders.is_whole(path):
        raise UserError(f"train.resume_from: {path} is damaged. Name another checkpoint.")
    step, inherited = int(name[1]), (state.get("origin") or {}).get("passed_over", [])
    passed = sorted([*inherited, *Rollbacks.read(source).batches])
    passed = [batch for batch in passed if batch < batch_of(step, passed)]
    return Origin(
        checkpoint=path,
        step=step,
        key=fingerprint([state["id"], step, passed]),
        identity=state["identity"],
        passed_over=passed,
    )


def check_origin(run: RunSpec) -> None:
    if (origin := run.origin) is None:
        return
    config, where = run.config, f"train.resume_from: {origin.checkpoint}"
    backend = origin.identity.get("model.backend", "megatron")
    if config.model.backend not in ("auto", backend) and "train.engine" not in origin.identity:
        raise UserError(
            f"{where} is a checkpoint of model.backend: {backend}, which the other cannot load. For"
            " weights alone, export it, and use model.path."
        )
    if origin.identity["the model"] != run.model.key and not run.unread:
        raise UserError(f"{where} was trained from another model. Give model.path as that run did.")
    for key in (*_MUST_STAY, *filter(None, [config.method.mini_batch_key])):
        if (then := origin.identity.get(key, KEYS[key].default)) != config.value(key):
            raise UserError(
                f"{where} was trained with {key}: {then}, and a run that takes over its optimizer"
                " and data position must keep that. For weights alone, use model.path."
            )
    if origin.identity.get("lora.init") != run.adapter_identity and not run.unread:
        raise UserError(f"{where} began with another adapter. Give lora.init as that run did.")
    if config.train.steps:
        check_steps_are_left(origin, config.train.steps)


def check_steps_are_left(origin: Origin, steps: int) -> None:
    if steps <= origin.step:
        raise UserError(
            f"train.resume_from is at step {origin.step}, and this run ends at step {steps}. Its"
            " steps are counted on from the checkpoint's, so raise train.steps or train.epochs."
        )


def origin_warnings(run: RunSpec) -> Iterator[str]:
    train = run.config.train
    if run.origin and (end := train.decay_steps or train.steps):
        stable, step = last_stable_step(train, end), run.origin.step
        if stable is not None and stable < step < end:
            yield (
                f"the cool-down begins after step {stable}, and train.resume_from is at step"
                f" {step}, so this run starts below train.lr. For a whole cool-down, set"
                f" train.cooldown_steps: {end - step}"
            )
    now = {"the training data": run.train_data.key, "seed": run.config.seed}
    for name, value in now.items():
        if run.origin and run.origin.identity[name] != value and not run.unread:
            yield (
                f"{name} is not that of train.resume_from's run, so this run goes on at the same"
                " position of another sample order"
            )
