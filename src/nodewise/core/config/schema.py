"""The whole config, and every key with its type, its default and what a change to it reruns.

A default is part of the stored format: runs are identified by the keys that differ from it.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator
from pydantic.fields import FieldInfo

from nodewise.core.config.fields import Effect, Location, Section, bookkeeping, result
from nodewise.core.config.sections.cluster import Cluster
from nodewise.core.config.sections.data import Data
from nodewise.core.config.sections.evaluation import Eval
from nodewise.core.config.sections.grpo import Grpo
from nodewise.core.config.sections.model import Model
from nodewise.core.config.sections.studies import Scale, Sweep
from nodewise.core.config.sections.train import Engine, Parallel, Train


def _valid_name(text: str) -> str:
    if text in ("cache", "mlflow.db", "mlartifacts"):
        raise ValueError("is taken by nodewise's own files in results_dir; try my-run")
    if not re.fullmatch(r"\w[\w.+-]*", text):
        usable = re.sub(r"[^\w.+-]+", "-", text[:60]).strip("-.+") or "my-run"
        raise ValueError(
            f"must be letters, digits and . _ + - only, as it names a folder; try {usable}"
        )
    if len(text.encode()) > 255:
        raise ValueError("is longer than the 255 bytes that a folder's name may have")
    return text


class Tracking(Section):
    uri: str | None = bookkeeping(
        None, "The MLflow store. Default: `MLFLOW_TRACKING_URI`, else `<results_dir>/mlflow.db`."
    )
    experiment: str = bookkeeping("nodewise", "The MLflow experiment.", min_length=1)


class Config(Section):
    name: Annotated[str, AfterValidator(_valid_name)] = bookkeeping(
        "run", "Results go to `<results_dir>/<name>/`."
    )
    seed: int = result(42, "Seeds the sample order and random weights.", ge=0, lt=2**32)
    results_dir: Location = bookkeeping(
        "results", "On a cluster, a folder that all nodes share.", validate_default=True
    )
    cache_dir: Location | None = bookkeeping(None, "Default: `<results_dir>/cache`.")
    model: Model
    data: Data
    train: Train = Train()
    engine: Engine = Engine()
    parallel: Parallel = Parallel()
    cluster: Cluster = Cluster()
    grpo: Grpo = Grpo()
    eval: Eval = Eval()
    sweep: Sweep = Sweep()
    scale: Scale = Scale()
    tracking: Tracking = Tracking()

    @property
    def cache(self) -> Path:
        return self.cache_dir or self.results_dir / "cache"

    @property
    def updates_per_step(self) -> int:
        mini = self.grpo.mini_batch_size if self.train.method == "grpo" else None
        return max(1, self.train.global_batch_size // mini) if mini else 1

    @property
    def samples_per_update(self) -> int:
        group = self.grpo.group_size if self.train.method == "grpo" else 1
        return self.train.global_batch_size * group // self.updates_per_step

    @property
    def eval_tokens(self) -> int:
        """The longest answer that evaluation generates."""
        usual = self.grpo.max_new_tokens if self.train.method == "grpo" else 256
        given = self.eval.max_new_tokens
        return 0 if self.train.method == "pretrain" else usual if given is None else given

    def value(self, key: str) -> Any:
        found: Any = self
        for part in key.split("."):
            found = getattr(found, part)
        return found


def _leaves(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _leaves(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS: dict[str, FieldInfo] = dict(_leaves(Config))
SECTIONS = frozenset(key.partition(".")[0] for key in KEYS if "." in key)


def effect_of(key: str) -> Effect:
    extra: Any = KEYS[key].json_schema_extra
    effect: Effect = extra["effect"]
    return effect


def changed_results(config: Config, section: str) -> dict[str, Any]:
    """The keys of a section that affect the result and are not at their default."""
    return {
        key: config.value(key)
        for key, field in KEYS.items()
        if key.startswith(f"{section}.")
        and effect_of(key) == "result"
        and config.value(key) != field.default
    }
