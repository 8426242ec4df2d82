"""What has reached a store, so that a command with nothing to send need not import MLflow."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from nodewise.analysis.tracking.records import TrackedRun, tracked_runs
from nodewise.core.config.schema import Config
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.files import last_lines, read_json, write_json
from nodewise.core.storage.run_folder import RunFolder

_SQLITE = "sqlite:///"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


@dataclass(frozen=True)
class TrackingStore:
    uri: str
    experiment: str

    @classmethod
    def of(cls, config: Config, directory: Path = Path()) -> Self:
        """The config's MLflow store. A relative path starts from `directory`."""
        default = f"{_SQLITE}{config.results_dir}/mlflow.db"
        uri = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or default
        scheme = _SQLITE if uri.startswith(_SQLITE) else ""
        if scheme or (":" not in uri and uri != "databricks"):
            path = os.path.expanduser(uri.removeprefix(scheme))  # noqa: PTH111
            uri = f"{scheme}{(directory / path).absolute()}"
        return cls(uri, config.tracking.experiment)

    @property
    def database(self) -> Path | None:
        return Path(self.uri.removeprefix(_SQLITE)) if self.uri.startswith(_SQLITE) else None


class Sent(BaseModel):
    run_id: str
    step: int = 0
    # If this is set, the store may have later steps than `step`, and must be asked.
    is_sending: bool = False
    stamp: str = ""


class SentLog:
    """How much of each of a folder's runs has been sent to one store."""

    def __init__(self, folder: RunFolder, store: TrackingStore) -> None:
        self._folder = folder
        self._path = folder.work / "tracking" / fingerprint([store.uri, store.experiment])
        was_deleted = store.database is not None and not store.database.exists()
        stored = {} if was_deleted else read_json(self._path, {})
        self.sent = {name: Sent.model_validate(entry) for name, entry in stored.items()}

    def save(self) -> None:
        write_json(self._path, {name: entry.model_dump() for name, entry in self.sent.items()})

    def unsent(self) -> list[TrackedRun]:
        return [record for record in tracked_runs(self._folder) if not self._has_all_of(record)]

    def _has_all_of(self, record: TrackedRun) -> bool:
        sent = self.sent.get(record.id)
        if sent is None or sent.stamp != record.stamp:
            return False
        return not record.steps or all(
            s["step"] <= sent.step for s in last_lines(record.steps)[-1:]
        )
