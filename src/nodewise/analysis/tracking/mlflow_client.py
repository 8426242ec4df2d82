"""Sends runs to MLflow. Sending one twice changes nothing."""

import itertools
import math
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from nodewise.analysis.tracking.records import TrackedRun, tracked_runs
from nodewise.analysis.tracking.sent import NO_POOL, Sent, SentLog, TrackingStore
from nodewise.analysis.tracking.sqlite_store import ID_TAG
from nodewise.core.storage.files import lines_after, read_lines
from nodewise.core.storage.run_folder import RunFolder

_FOLDER_TAG, _PARENT_TAG = "nodewise.folder", "mlflow.parentRunId"
_REDONE_TAG, _LOSS = "nodewise.redone_from_step", "train/loss"
# Marks the experiment as model training; the UI otherwise opens on its pages for LLM traces.
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_MAX_TEXT = 5000
# MLflow takes 1,000 values in a request, and 100 parameters or tags.
_VALUES_AT_ONCE, _STEPS_AT_ONCE, _TEXTS_AT_ONCE = 1000, 15, 100


def create_database(path: Path) -> None:
    _client(f"sqlite:///{path}").search_experiments()


def _client(uri: str) -> MlflowClient:
    if uri.startswith("sqlite:"):
        os.environ.update(NO_POOL)
    return MlflowClient(uri)


class MlflowSender:
    def __init__(self, store: TrackingStore) -> None:
        self._store, self._client = store, _client(store.uri)
        self._beside = store.database.parent if store.database else None
        found = self._client.get_experiment_by_name(store.experiment)
        # Left alone, MLflow would put artifacts under whatever folder it was started in.
        artifacts = store.sqlite.artifacts.as_uri() if store.sqlite else None
        self._experiment: str = (
            found.experiment_id
            if found
            else self._client.create_experiment(store.experiment, artifacts, _TRAINING)
        )

    def send_all(self, folder: RunFolder) -> None:
        sent_log = SentLog(folder, self._store)
        for tracked in sent_log.unsent():
            self._send(tracked, sent_log)

    def _send(self, tracked: TrackedRun, sent_log: SentLog) -> None:
        stamp, run = tracked.stamp, self._run_of(tracked, sent_log)
        sent, is_live = sent_log.sent[tracked.id], run.info.lifecycle_stage == "active"
        steps = self._new_steps(run, tracked, sent)
        if stamp != sent.stamp and is_live:
            self._send_texts(run, tracked)
        for lines in itertools.batched(steps, _STEPS_AT_ONCE):
            values = [m for line in lines for m in _metrics(line, line["step"], line["time"])]
            sent.is_sending = True
            sent_log.save()
            if is_live:
                self._client.log_batch(sent.run_id, metrics=values)
            sent.step, sent.time, sent.is_sending = lines[-1]["step"], lines[-1]["time"], False
            sent_log.save()
        if stamp != sent.stamp and is_live:
            self._send_outcome(run, tracked)
        sent.stamp, sent.is_sending = stamp, False
        sent_log.save()

    def _run_of(self, tracked: TrackedRun, sent_log: SentLog) -> Run:
        """A copied folder has its original's ids, so an MLflow run also names its folder."""
        folder, sent = sent_log.folder, sent_log.sent.get(tracked.id)
        parent = sent_log.sent[tracked.parent].run_id if tracked.parent else None
        known = self._known_runs(tracked, sent)
        if parent:
            known = [run for run in known if run.data.tags.get(_PARENT_TAG) == parent]
        own = [run for run in known if parent or _is_same(self._home_of(run, folder), folder)]
        # A run whose folder no longer holds it was moved here.
        own = own or [run for run in known if not _holds(self._home_of(run, folder), tracked)]
        own.sort(key=lambda run: run.info.run_name != tracked.name)
        home = folder.root.name if folder.root.parent == self._beside else str(folder.root)
        if not own:
            tags = {ID_TAG: tracked.id, _FOLDER_TAG: home} | (
                {_PARENT_TAG: parent} if parent else {}
            )
            own = [self._client.create_run(self._experiment, tags=tags, run_name=tracked.name)]
        run, before = own[0], self._home_of(own[0], folder)
        if run.data.tags.get(_FOLDER_TAG) != home and run.info.lifecycle_stage == "active":
            self._client.set_tag(run.info.run_id, _FOLDER_TAG, home)
            if before.root.name != folder.root.name:
                self._client.update_run(run.info.run_id, name=tracked.name)
        if not (sent and (sent.run_id, sent.folder) == (run.info.run_id, str(folder.root))):
            sent_log.sent[tracked.id] = Sent(
                run_id=run.info.run_id, is_sending=bool(known), folder=str(folder.root)
            )
            sent_log.save()
        return run

    def _known_runs(self, tracked: TrackedRun, sent: Sent | None) -> list[Run]:
        if sent:
            try:
                return [self._client.get_run(sent.run_id)]
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
        # The run may exist though the sent log was lost, or never written.
        wanted = f"tags.`{ID_TAG}` = '{tracked.id}'"
        return list(self._client.search_runs([self._experiment], wanted, ViewType.ALL))

    def _home_of(self, run: Run, asking: RunFolder) -> RunFolder:
        """A folder beside the SQLite file is known by its name alone, as the two move together."""
        if home := run.data.tags.get(_FOLDER_TAG):
            return RunFolder((self._beside or Path()) / home)
        # The first release set no such tag.
        results, params = asking.root.parent, run.data.params
        if results != self._beside:
            results = Path(params.get("results_dir", results))
        return RunFolder(results / params.get("name", asking.root.name))

    def _new_steps(self, run: Run, tracked: TrackedRun, sent: Sent) -> list[dict[str, Any]]:
        if tracked.steps is None:
            return []
        lines = lines_after(tracked.steps, sent.step - 1, ["time"])
        # The file is shorter than what was sent while a resume or a rollback redoes steps.
        is_redone = lines[0]["time"] != sent.time if lines else tracked.status != "RUNNING"
        if sent.is_sending or (sent.step and is_redone):
            lines = read_lines(tracked.steps, ["time"])
            sent.step = self._last_step(run, lines)
        sent.time = next((s["time"] for s in lines if s["step"] == sent.step), sent.time)
        return [line for line in lines if line["step"] > sent.step]

    def _last_step(self, run: Run, lines: list[dict[str, Any]]) -> int:
        """The store's last step, once it is rid of those that were redone with another result."""
        run_id, now = run.info.run_id, {line["step"]: line.get(_LOSS) for line in lines}
        history = self._client.get_metric_history(run_id, _LOSS)
        changed = [
            m.step
            for m in history
            if now.get(m.step) not in (None, m.value) and math.isfinite(m.value)
        ]
        if changed and run.info.lifecycle_stage == "active":
            first = min(changed)
            if database := self._store.sqlite:
                outdated = [(m.step, m.timestamp) for m in history if m.step >= first]
                database.forget_steps(run_id, outdated)
                return int(first - 1)
            # A tracking server has no way to delete a metric.
            self._client.set_tag(run_id, _REDONE_TAG, str(first))
        return max((metric.step for metric in history), default=0)

    def _send_texts(self, run: Run, tracked: TrackedRun) -> None:
        """A parameter cannot change, so a value that a resumed run has changed becomes a tag."""
        parameters, known = _texts(tracked.parameters()), run.data.params
        changed = {f"now.{k}": v for k, v in parameters.items() if known.get(k, v) != v}
        new = [Param(key, value) for key, value in parameters.items() if key not in known]
        for params in itertools.batched(new, _TEXTS_AT_ONCE):
            self._client.log_batch(run.info.run_id, params=params)
        for tags in itertools.batched((_texts(tracked.tags) | changed).items(), _TEXTS_AT_ONCE):
            self._client.log_batch(run.info.run_id, tags=[RunTag(*tag) for tag in tags])

    def _send_outcome(self, run: Run, tracked: TrackedRun) -> None:
        run_id = run.info.run_id
        results = _metrics(tracked.results, tracked.last_step, time.time())
        new = [m for m in results if run.data.metrics.get(m.key) != m.value]
        for metrics in itertools.batched(new, _VALUES_AT_ONCE):
            self._client.log_batch(run_id, metrics=metrics)
        for path in tracked.artifacts:
            if path.exists():
                self._client.log_artifact(run_id, str(path))
        if tracked.status == "RUNNING":
            self._client.update_run(run_id, status="RUNNING")
        elif tracked.status != run.info.status:
            self._client.set_terminated(run_id, tracked.status)


def _is_same(one: RunFolder, other: RunFolder) -> bool:
    return one.root.resolve() == other.root.resolve()


def _holds(folder: RunFolder, tracked: TrackedRun) -> bool:
    try:
        return any(each.id == tracked.id for each in tracked_runs(folder))
    except PermissionError:
        # It is another user's, who has not moved it.
        return True


def _name(key: str) -> str:
    """The key, in the characters that MLflow allows."""
    return re.sub(r"[^\w\-. /]", "_", key.replace("@", "_at_"))[:240]


def _texts(values: Mapping[str, str]) -> dict[str, str]:
    return {_name(key): value[:_MAX_TEXT] for key, value in values.items()}


def _metrics(values: Mapping[str, Any], step: int, when: float) -> list[Metric]:
    return [
        Metric(_name(key), float(value), int(when * 1000), step)
        for key, value in values.items()
        if key not in ("step", "time") and isinstance(value, int | float)
    ]
