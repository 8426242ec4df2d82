"""Sends runs to MLflow. Sending one twice changes nothing."""

import itertools
import re
import time
from collections.abc import Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from nodewise.analysis.tracking.records import TrackedRun
from nodewise.analysis.tracking.sent import Sent, SentLog, TrackingStore
from nodewise.core.storage.files import lines_after

_ID_TAG = "nodewise.id"
# Marks the experiment as model training; the UI otherwise opens on its pages for LLM traces.
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_MAX_TEXT = 5000
# MLflow takes 1,000 values in a request, and 100 parameters or tags.
_VALUES_AT_ONCE, _STEPS_AT_ONCE, _TEXTS_AT_ONCE = 1000, 15, 100


class MlflowSender:
    def __init__(self, store: TrackingStore) -> None:
        self._client = MlflowClient(store.uri)
        found = self._client.get_experiment_by_name(store.experiment)
        # Left alone, MLflow would put artifacts under whatever folder it was started in.
        artifacts = (store.database.parent / "mlartifacts").as_uri() if store.database else None
        self._experiment: str = (
            found.experiment_id
            if found
            else self._client.create_experiment(store.experiment, artifacts, _TRAINING)
        )

    def send(self, tracked: TrackedRun, sent_log: SentLog) -> None:
        stamp, run = tracked.stamp, self._run_of(tracked, sent_log)
        sent, is_live = sent_log.sent[tracked.id], run.info.lifecycle_stage == "active"
        if sent.is_sending:
            sent.step = self._last_step(run)
        steps = lines_after(tracked.steps, sent.step) if tracked.steps else []
        if stamp != sent.stamp and is_live:
            self._send_texts(run, tracked)
        for lines in itertools.batched(steps, _STEPS_AT_ONCE):
            values = [m for line in lines for m in _metrics(line, line["step"], line["time"])]
            sent.is_sending = True
            sent_log.save()
            if is_live:
                self._client.log_batch(sent.run_id, metrics=values)
            sent.step, sent.is_sending = lines[-1]["step"], False
            sent_log.save()
        if stamp != sent.stamp and is_live:
            self._send_outcome(run, tracked)
        sent.stamp, sent.is_sending = stamp, False
        sent_log.save()

    def _run_of(self, tracked: TrackedRun, sent_log: SentLog) -> Run:
        if tracked.id in sent_log.sent:
            try:
                return self._client.get_run(sent_log.sent[tracked.id].run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        # The run may exist though the sent log was lost, or never written.
        found = self._client.search_runs([self._experiment], f"tags.`{_ID_TAG}` = '{tracked.id}'")
        if found:
            run: Run = found[0]
        else:
            tags = {_ID_TAG: tracked.id}
            if tracked.parent:
                tags["mlflow.parentRunId"] = sent_log.sent[tracked.parent].run_id
            run = self._client.create_run(self._experiment, tags=tags, run_name=tracked.name)
        sent_log.sent[tracked.id] = Sent(run_id=run.info.run_id, is_sending=bool(found))
        return run

    def _last_step(self, run: Run) -> int:
        history = self._client.get_metric_history(run.info.run_id, "train/loss")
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
