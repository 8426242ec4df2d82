"""Chooses points with Optuna. The study lives in a journal file, which is safe on shared disks."""

import json
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import ExperimentalWarning
from optuna.trial import TrialState

from nodewise.analysis.study_records import INTERRUPTED, Point, Study, Trial
from nodewise.core.config.sections.studies import Range
from nodewise.workflow.plan.sweep_space import SweepSpec, is_whole_number
from nodewise.workflow.sweeps.journal import open_journal

_RANDOM_TRIALS = 5
# How often to ask the sampler, by whether the space is finite. After that we take a valid point
# ourselves or, in a range, give up.
_MAX_ASKS = {True: 10, False: 200}


class Search:
    """The Optuna study, for the length of one transaction of the trial store.

    Our trial files are the source of truth, and Optuna is told the results that it missed.
    """

    def __init__(
        self, sweep: SweepSpec, journal: Path, study: Study, trials: list[Trial], seed: int
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._sweep = sweep
        self._distributions = {key: _distribution(key, v) for key, v in sweep.space.items()}
        self._study = open_journal(journal, study, trials, self._distributions)
        self._sync_study(study, {trial.asked: trial for trial in trials})
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            self._study.sampler = optuna.samplers.TPESampler(
                # With a fixed seed, each transaction would propose the first points again.
                seed=(seed + len(self._study.trials)) % 2**32,
                n_startup_trials=_RANDOM_TRIALS,
                # This keeps concurrent trials from getting nearby points.
                constant_liar=True,
            )
        self._shuffled = list(sweep.grid()) if sweep.is_finite else []
        random.Random(seed).shuffle(self._shuffled)

    def propose(
        self, tried: list[Point], allows: Callable[[Point], bool], first: Sequence[Point] = ()
    ) -> tuple[int, Point] | None:
        """A new and allowed point with Optuna's trial number for it, or None if none is left."""

        def is_fresh(point: Point) -> bool:
            return point not in tried and allows(point)

        finite, fallback = (
            self._sweep.is_finite,
            next(filter(is_fresh, [*first, *self._shuffled]), None),
        )
        if finite and fallback is None:
            return None
        is_given = finite and (bool(first) or len(tried) < _RANDOM_TRIALS)
        for trial in self._ask(0 if is_given else _MAX_ASKS[finite], fallback):
            point = {key: _decode(trial.params[key]) for key in self._distributions}
            if is_fresh(point):
                return trial.number, point
            # The sampler learns to avoid pruned points, but takes no note of failed ones.
            self._study.tell(trial, state=TrialState.FAIL if point in tried else TrialState.PRUNED)
        return None

    def _ask(self, times: int, fallback: Point | None) -> Iterator[optuna.Trial]:
        for _ in range(times):
            yield self._study.ask(self._distributions)
        if fallback is not None:
            self._study.enqueue_trial({key: json.dumps(value) for key, value in fallback.items()})
            yield self._study.ask(self._distributions)

    def _sync_study(self, study: Study, trials: Mapping[int | None, Trial]) -> None:
        for asked in self._study.get_trials(states=[TrialState.RUNNING]):
            trial = trials.get(asked.number)
            if trial is None or (trial.state, trial.reason) == ("FAIL", INTERRUPTED):
                self._study.tell(asked.number, state=TrialState.FAIL)
            elif trial.state == "COMPLETE":
                self._study.tell(asked.number, [trial.values[name] for name in study.objectives])
            elif not trial.is_open:
                self._study.tell(asked.number, state=TrialState.PRUNED)


def _distribution(key: str, values: list[object] | Range) -> BaseDistribution:
    """Listed values are encoded as JSON, since they may be lists and Optuna stores only scalars."""
    if isinstance(values, list):
        return CategoricalDistribution(list(dict.fromkeys(map(json.dumps, values))))
    if is_whole_number(key):
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _decode(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value
