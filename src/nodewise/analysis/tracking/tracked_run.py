"""What one MLflow run should hold. Needs no MLflow."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nodewise.analysis.tracking.data_sets import DataSet
from nodewise.analysis.value_text import value_text
from nodewise.core.config import yaml_text
from nodewise.core.config.secrets import HIDDEN, SECRET_NAME, Secrets
from nodewise.core.storage.cache import fingerprint
from nodewise.errors import UserError

# In an experiment's config, this section may also stand in a stage or in the matrix.
_CLUSTER = re.compile(r"cluster\.|(stages|matrix)\b.*\bcluster\b", re.DOTALL)


@dataclass(frozen=True)
class TrackedRun:
    """A training run, a study, a trial or an experiment."""

    id: str
    name: str
    status: str
    config: Path
    parent: str | None = None
    point: Mapping[str, Any] = field(default_factory=dict)
    steps: Path | None = None
    results: Mapping[str, float | None] = field(default_factory=dict)
    # The step that `results` belong to.
    last_step: int = 0
    tags: Mapping[str, str] = field(default_factory=dict)
    artifacts: tuple[Path, ...] = ()
    data_sets: tuple[DataSet, ...] = ()
    # Its own export. `exports` has that of every run in the folder, each with the time of its
    # making, since an export that is set aside may leave its run behind.
    export: Path | None = None
    exports: Mapping[Path, int] = field(default_factory=dict)
    # An experiment's comparison.csv, and those of its columns that tell variants apart.
    comparison: tuple[Path, tuple[str, ...]] | None = None

    @property
    def stamp(self) -> str:
        """A fingerprint that changes whenever anything but the step metrics does."""
        times = [written_at(path) for path in (self.config, *self.artifacts)]
        exports = {str(path): made for path, made in self.exports.items()}
        texts = [self.name, self.status, dict(self.tags)]
        return fingerprint([texts, dict(self.results), times, exports])

    def parameters(self) -> dict[str, str]:
        values = dict(self.point)
        # The steps are worth sending though the config's copy is damaged.
        with contextlib.suppress(UserError, AttributeError):
            values = dict(flatten(yaml_text.read(self.config)[0])) | values
        return shown(values)


def written_at(path: Path) -> int:
    """Zero if there is no such file."""
    try:
        return path.stat().st_mtime_ns
    except (FileNotFoundError, NotADirectoryError):
        return 0


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def shown(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The values as text, with secrets hidden, since an MLflow store is often shared."""
    secrets, texts = Secrets({}), {}
    for key, value in values.items():
        text = value_text(value)
        is_secret = _CLUSTER.match(both := f"{key} {text}") and SECRET_NAME.search(both)
        texts[prefix + key] = HIDDEN if is_secret else secrets.hide(text)
    return texts
