"""Keeps MLflow up to date from a process of its own, so that no fault of the store stops a run.

`python -m nodewise.analysis.tracking.follower RUN_FOLDER EXPERIMENT` sends until its input closes,
which also happens when its parent is killed, and then sends once more.
"""

import contextlib
import logging
import os
import select
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from nodewise.analysis.tracking.sent import NO_TELEMETRY, SentLog, TrackingStore
from nodewise.core.garbage_collection import collect_rarely
from nodewise.core.storage.lock import locked
from nodewise.core.storage.run_folder import RunFolder

_POLL_S = 3
_LAST_SEND_S = 300
_SHORT_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


@contextlib.contextmanager
def syncing_to_mlflow(folder: RunFolder, store: TrackingStore) -> Iterator[None]:
    log = folder.logs / "tracking.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder.root), store.experiment],
            env=_SHORT_TIMEOUTS | os.environ | NO_TELEMETRY | {"MLFLOW_TRACKING_URI": store.uri},
            # MLflow puts its working folder into an SQL statement, wrongly quoted.
            cwd=next(path for path in folder.root.parents if "'" not in str(path)),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            # This puts it out of reach of Ctrl-C, so that it can record how the run ended.
            start_new_session=True,
        )
    try:
        yield
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_LAST_SEND_S)
        process.kill()
        if process.wait():
            print(
                f"Warning: MLflow is not up to date; see {log}. Nothing is lost: the same command"
                " sends the rest.",
                file=sys.stderr,
            )


def sync_to_mlflow(folder: RunFolder, store: TrackingStore) -> None:
    if SentLog(folder, store).unsent():
        with syncing_to_mlflow(folder, store):
            pass


def send_unsent(folder: RunFolder, store: TrackingStore) -> None:
    if not SentLog(folder, store).unsent():
        return
    from nodewise.analysis.tracking.mlflow_client import MlflowSender

    # Runs share a store, and two that create an SQLite file at once leave it broken.
    with locked(folder.root.parent / ".mlflow.lock", "the MLflow store", wait=True):
        sent_log = SentLog(folder, store)
        sender = MlflowSender(store)
        for tracked in sent_log.unsent():
            sender.send(tracked, sent_log)


def main(folder: RunFolder, store: TrackingStore) -> int:
    logging.disable(logging.INFO)
    last_error = ""
    while True:
        closed = bool(select.select([sys.stdin], [], [], _POLL_S)[0])
        try:
            send_unsent(folder, store)
            last_error = ""
        except Exception as error:
            if last_error != type(error).__name__:
                traceback.print_exc()
            last_error = type(error).__name__
        if closed:
            return int(bool(last_error))


if __name__ == "__main__":
    collect_rarely()
    sys.exit(
        main(
            RunFolder(Path(sys.argv[1])),
            TrackingStore(os.environ["MLFLOW_TRACKING_URI"], sys.argv[2]),
        )
    )
