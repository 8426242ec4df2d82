"""Sends a folder's backlog, in short turns at the lock that all runs of a store share."""

import time

from nodewise.analysis.tracking.backlog import Backlog, Folders
from nodewise.analysis.tracking.experiments import outer_results, with_relatives
from nodewise.analysis.tracking.rounds import Round
from nodewise.analysis.tracking.sent import TrackingStore, folders_of
from nodewise.analysis.tracking.tracked_run import written_at
from nodewise.core.storage.lock import POLL_S, locked
from nodewise.errors import UserError

# Whoever waits for the lock looks at least once in this time.
GIVE_WAY_S = 2 * POLL_S


def needs_repair(store: TrackingStore) -> bool:
    return store.sqlite is not None and store.sqlite.needs_repair()


def send_backlog(backlog: Backlog, checks: bool, shares: Round | None = None) -> Round:
    """Sends one round. `checks` has an SQLite store looked over, too slowly for every poll."""
    folder, store, unsent = backlog.folder, backlog.store, backlog.unsent()
    database, shares = store.sqlite, shares or Round()
    if not (
        unsent or (database and database.unfilled.exists()) or (checks and needs_repair(store))
    ):
        return shares
    # MLflow takes seconds to import, and is needed only now.
    from nodewise.analysis.tracking import mlflow_client
    from nodewise.analysis.tracking.repair import repair

    results = outer_results(folder.root.parent)

    def send(folders: Folders, to: TrackingStore) -> None:
        if folders and not shares.is_paused:
            mlflow_client.MlflowSender(to, shares).send_all(folders)

    def fill() -> None:
        """A new file gets every run folder of the store."""
        for other, its_store in folders_of(store, results):
            try:
                if other.root not in shares.served:
                    send(with_relatives(other), its_store)
            except (UserError, PermissionError) as error:
                print(f"Warning: {other.root} is not whole in MLflow: {error}", flush=True)
            if shares.is_paused:
                return
            shares.served.add(other.root)

    made_at, was_corrupt = 0, False
    while True:
        # Runs share a store, and two that create an SQLite file at once leave it broken.
        with locked(results / ".mlflow.lock", "the MLflow store", wait=True):
            if database and (checks or database.is_missing()):
                repair(folder, store, database)
            before, made_at = made_at, written_at(database.unfilled) if database else 0
            if made_at not in (0, before):
                # What this round has sent so far went to a file that has been replaced.
                shares.served.clear()
            shares.begin_turn()
            try:
                send(unsent, store)
                if made_at:
                    fill()
            except Exception:
                if was_corrupt or not (database and database.is_corrupt()):
                    raise
                repair(folder, store, database, is_corrupt=True)
                unsent, was_corrupt, shares.is_paused = with_relatives(folder), True, True
            if not shares.is_paused:
                if database and made_at and not shares.behind:
                    database.unfilled.unlink(missing_ok=True)
                return shares
        checks = False
        time.sleep(GIVE_WAY_S)
