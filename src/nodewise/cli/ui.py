"""`nodewise ui`."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from nodewise.analysis.tracking.follower import sync_to_mlflow
from nodewise.analysis.tracking.sent import NO_POOL, NO_TELEMETRY, TrackingStore, folders_of
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError
from nodewise.workflow.submit.resume import load_config


def serve(files: Sequence[Path], overrides: Sequence[str], port: int) -> None:
    config = load_config(files, overrides)
    store = TrackingStore.of(config)
    named = [(RunFolder(config.results_dir / config.name), store)]
    # Any run's follower repairs the store for all, so the named one need not exist.
    for folder, its_store in itertools.chain(named, folders_of(store, config.results_dir)):
        if folder.root.is_dir():
            sync_to_mlflow(folder, its_store)
            break
    if store.uri.startswith(("http://", "https://")):
        print("These results are on the tracking server that tracking.uri names. Open it there.")
        return
    if store.database and not store.database.exists():
        raise UserError(f"there is no {store.database} yet. Name the config that you ran.")
    print(f"MLflow: http://127.0.0.1:{port}", flush=True)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", store.uri]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # MLflow's background jobs serve other features, and cost a login node a dozen processes.
    quiet = NO_TELEMETRY | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    pooling = NO_POOL if store.database else {}
    os.execve(sys.executable, command, os.environ | quiet | pooling)
