"""What has reached a store, so that a command with nothing to send need not import MLflow."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, TypeAdapter

from nodewise.analysis.tracking.experiments import Membership, outer_results
from nodewise.analysis.tracking.records import tracked_runs
from nodewise.analysis.tracking.sqlite_store import SqliteStore
from nodewise.analysis.tracking.tracked_run import TrackedRun
from nodewise.core.config import yaml_text
from nodewise.core.config.schema import Config, Tracking
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.files import last_lines, read_memo, write_json
from nodewise.core.storage.run_folder import ExperimentFolder, RunFolder
from nodewise.errors import UserError

_SQLITE = "sqlite:///"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
# A connection that is kept open would go on using an SQLite file that has since been replaced.
NO_POOL = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}


def default_uri(results: Path) -> str:
    return f"{_SQLITE}{outer_results(results)}/mlflow.db"


@dataclass(frozen=True)
class TrackingStore:
    uri: str
    experiment: str

    @classmethod
    def of(cls, config: Config, directory: Path = Path()) -> Self:
        """The config's MLflow store. A relative path starts from `directory`."""
        default = default_uri(config.results_dir)
        uri = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or default
        scheme = _SQLITE if uri.startswith(_SQLITE) else ""
        if scheme or (":" not in uri and uri != "databricks"):
            path = os.path.expanduser(uri.removeprefix(scheme))  # noqa: PTH111
            uri = f"{scheme}{(directory / path).absolute()}"
        return cls(uri, config.tracking.experiment)

    @property
    def database(self) -> Path | None:
        path = self.uri.removeprefix(_SQLITE).partition("?")[0]
        return Path(path) if self.uri.startswith(_SQLITE) else None

    @property
    def sqlite(self) -> SqliteStore | None:
        return SqliteStore(self.database) if self.database else None


class Sent(BaseModel):
    run_id: str
    step: int = 0
    # The `time` of the line of that step, which changes when the step is done again.
    time: float = 0
    # If this is set, the store may have later steps than `step`, and must be asked.
    is_sending: bool = False
    stamp: str = ""
    # The run folder that sent it. In a folder that was copied or moved, this names another.
    folder: str = ""
    # The weights of each export that has become a logged model.
    models: list[str] = []


_ENTRIES = TypeAdapter(dict[str, Sent])


class SentLog:
    """How much of each of a folder's runs has been sent to one store."""

    def __init__(
        self, folder: RunFolder, store: TrackingStore, held: set[str] | None = None
    ) -> None:
        """`held` is the store's run ids, if the caller has asked for them already."""
        self.folder = folder
        self.path = folder.work / "tracking" / fingerprint([store.uri, store.experiment])
        self.sent: dict[str, Sent] = read_memo(self.path, _ENTRIES.validate_python, {})
        # The file may have been made anew since, by a run in another folder too.
        if held is None and self.sent and store.sqlite:
            held = store.sqlite.run_ids()
        if held is not None:
            self.sent = {name: sent for name, sent in self.sent.items() if sent.run_id in held}

    def save(self) -> None:
        write_json(self.path, {name: entry.model_dump() for name, entry in self.sent.items()})

    def unsent(self, membership: Membership | None = None) -> list[TrackedRun]:
        return [run for run in tracked_runs(self.folder, membership) if not self.has_all_of(run)]

    def has_all_of(self, record: TrackedRun) -> bool:
        sent = self.sent.get(record.id)
        if sent is None or sent.stamp != record.stamp or sent.folder != str(self.folder.root):
            return False
        last = last_lines(record.steps, needs=["time"])[-1:] if record.steps else []
        return all(
            s["step"] < sent.step or (s["step"], s["time"]) == (sent.step, sent.time) for s in last
        )


def folders_of(store: TrackingStore, results: Path) -> Iterator[tuple[RunFolder, TrackingStore]]:
    """The runs and experiments that belong in this store, each with its MLflow experiment."""
    for folder in map(RunFolder, sorted(results.glob("*"))):
        if (tracking := _tracking(folder)) is None:
            continue
        own = TrackingStore(store.uri, tracking.experiment)
        is_named = (tracking.uri or default_uri(results)) == store.uri
        if is_named or SentLog(folder, own).path.exists():
            yield folder, own


def _tracking(folder: RunFolder) -> Tracking | None:
    """From the folder's latest config that can be read."""
    for each in [folder, *folder.earlier_runs()]:
        for config in (each.config, each.sweep.config, each.scale.config):
            with contextlib.suppress(UserError, ValueError, LookupError, TypeError):
                return Tracking.model_validate(yaml_text.read(config)[0]["tracking"])
    # An experiment's config may leave every key of the section out.
    return Tracking() if ExperimentFolder(folder.root).record.exists() else None
