"""Chooses points with Optuna. The study lives in a journal file, which is safe on shared disks."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from nodewise.config.schema import Range
from nodewise.tuning.space import Point, SweepSpec, is_whole_number

_RANDOM_TRIALS = 5
# How often to ask the sampler before taking a valid point ourselves, or giving up on a range.
_ASKS = {True: 10, False: 200}


class Search:
    """The caller holds the sweep's lock, so whatever is still RUNNING was interrupted."""

    def __init__(self, sweep: SweepSpec, journal: Path, maximize: bool, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._sweep = sweep
        self._distributions = {key: _distribution(key, v) for key, v in sweep.space.items()}
        Path(f"{journal}.lock").unlink(missing_ok=True)
        backend = JournalFileBackend(str(journal), JournalFileOpenLock(str(journal)))
        self._study = optuna.create_study(
            storage=JournalStorage(backend),
            study_name="nodewise",
            direction="maximize" if maximize else "minimize",
            load_if_exists=True,
        )
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            self._study.tell(trial.number, state=TrialState.FAIL)
        # With the same seed again, a resumed study would propose its first points again.
        self._study.sampler = optuna.samplers.TPESampler(
            seed=(seed + len(self._study.trials)) % 2**32, n_startup_trials=_RANDOM_TRIALS
        )
        self._shuffled = list(sweep.grid()) if sweep.is_finite else []
        random.Random(seed).shuffle(self._shuffled)

    def propose(self, tried: list[Point]) -> tuple[int, Point] | None:
        """Optuna's number for a point that is valid and new, or None if there is none left."""

        def is_fresh(point: Point) -> bool:
            return point not in tried and not self._sweep.why_invalid(point)

        for trial in self._asked(len(tried), filter(is_fresh, self._shuffled)):
            point = {key: _decode(trial.params[key]) for key in self._distributions}
            if is_fresh(point):
                return trial.number, point
            self._study.tell(trial, state=TrialState.PRUNED)
        return None

    def _asked(self, tried: int, fresh: Iterator[Point]) -> Iterator[optuna.Trial]:
        finite = self._sweep.is_finite
        spare = next(fresh, None)
        if finite and spare is None:
            return
        for _ in range(0 if finite and tried < _RANDOM_TRIALS else _ASKS[finite]):
            yield self._study.ask(self._distributions)
        if spare is not None:
            self._study.enqueue_trial({key: json.dumps(value) for key, value in spare.items()})
            yield self._study.ask(self._distributions)

    def tell(self, number: int, value: float | None) -> None:
        # The sampler learns to avoid pruned points, but takes no note of failed ones.
        self._study.tell(number, value, TrialState.PRUNED if value is None else None)


def _distribution(key: str, values: list[object] | Range) -> BaseDistribution:
    """Listed values travel as JSON, since Optuna stores only plain ones and these may be lists."""
    if isinstance(values, list):
        return CategoricalDistribution(list(dict.fromkeys(map(json.dumps, values))))
    if is_whole_number(key):
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _decode(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value
