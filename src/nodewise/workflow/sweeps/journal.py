"""Opens Optuna's journal, and makes a damaged or lost one anew from the trials' own files."""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState, create_trial

from nodewise.analysis.study_records import Study, Trial, maximises


def open_journal(
    path: Path, study: Study, trials: list[Trial], distributions: dict[str, BaseDistribution]
) -> optuna.Study:
    """Trials that it lacked are added as running. Call it with the study's lock."""
    try:
        # Optuna overlooks a damaged last line, and then appends to it.
        *lines, unfinished = path.read_bytes().split(b"\n") if path.exists() else [b""]
        for line in [*lines, *([unfinished + b"\0"] if unfinished else [])]:
            json.loads(line.decode())
        found = _open(path, study)
        if any(not t.params.keys() <= distributions.keys() for t in found.trials):
            raise ValueError
    except (ValueError, LookupError, TypeError, AssertionError):
        path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:4]}"))
        found = _open(path, study)
    _add_missing(found, {t.asked: t for t in trials if t.asked is not None}, distributions)
    return found


def _open(path: Path, study: Study) -> optuna.Study:
    # Optuna's own lock outlives a kill, and the caller holds ours.
    Path(f"{path}.lock").unlink(missing_ok=True)
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path)))),
        study_name="nodewise",
        directions=["maximize" if maximises(name) else "minimize" for name in study.objectives],
        load_if_exists=True,
    )


def _add_missing(
    found: optuna.Study, trials: Mapping[int, Trial], distributions: dict[str, BaseDistribution]
) -> None:
    """Each keeps Optuna's number for it, so points that were passed over leave a failed trial."""
    listed = {key for key, d in distributions.items() if isinstance(d, CategoricalDistribution)}
    for number in range(len(found.trials), max(trials, default=-1) + 1):
        if (trial := trials.get(number)) is None:
            found.add_trial(create_trial(state=TrialState.FAIL))
            continue
        params = {k: json.dumps(v) if k in listed else v for k, v in trial.point.items()}
        found.add_trial(
            create_trial(state=TrialState.RUNNING, params=params, distributions=distributions)
        )
