"""Chooses points with Optuna."""

import json
import random
import warnings
from collections.abc import Callable, Iterator, Sequence

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import ExperimentalWarning
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from nodewise.analysis.study_records import INTERRUPTED, Point, Study, Trial, sign_of
from nodewise.core.config.sections.studies import Range
from nodewise.workflow.plan.sweep_space import SweepSpec, is_whole_number

_RANDOM_TRIALS = 5
# How often to ask the sampler, by whether the space is finite. After that we take a valid point
# ourselves or, in a range, give up.
_MAX_ASKS = {True: 10, False: 200}


class Search:
    """The Optuna study, for the length of one transaction of the trial store.

    It is made in memory, from our own records. What it proposes is noted in `study`.
    """

    def __init__(self, sweep: SweepSpec, study: Study, trials: list[Trial], seed: int) -> None:
        self._sweep, self._record, self._study = sweep, study, empty_study(study)
        self._distributions = {key: distribution(key, v) for key, v in sweep.space.items()}
        asked = {trial.asked: trial for trial in trials if trial.asked is not None}
        for number in range(max(study.asked or 0, max(asked, default=-1) + 1)):
            self._study.add_trial(self._recall(number, asked.get(number)))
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
            point = {key: decode(trial.params[key]) for key in self._distributions}
            self._record.asked = trial.number + 1
            if is_fresh(point):
                return trial.number, point
            if point not in tried:
                self._record.passed_over[trial.number] = point
            # The sampler learns to avoid pruned points, but takes no note of failed ones.
            self._study.tell(trial, state=TrialState.FAIL if point in tried else TrialState.PRUNED)
        return None

    def _ask(self, times: int, fallback: Point | None) -> Iterator[optuna.Trial]:
        for _ in range(times):
            yield self._study.ask(self._distributions)
        if fallback is not None:
            self._study.enqueue_trial({key: json.dumps(value) for key, value in fallback.items()})
            yield self._study.ask(self._distributions)

    def _recall(self, number: int, trial: Trial | None) -> FrozenTrial:
        """One earlier proposal, as the sampler is to learn from it."""
        study, state = self._record, TrialState.PRUNED
        point = trial.point if trial else study.passed_over.get(number)
        if point is None or (trial and (trial.state, trial.reason) == ("FAIL", INTERRUPTED)):
            return create_trial(state=TrialState.FAIL)
        values = None
        if trial and study.ranking([trial]):
            state, values = TrialState.COMPLETE, [trial.values[name] for name in study.objectives]
        elif trial and trial.is_open and not trial.standings:
            state = TrialState.RUNNING
        # It ranks pruned trials by their scores, and so learns from those that wait at a rung too.
        scores = rung_scores(study, trial) if trial and trial.state != "FAIL" else []
        listed = {key for key, given in self._sweep.space.items() if isinstance(given, list)}
        return create_trial(
            state=state,
            values=values,
            params={key: json.dumps(v) if key in listed else v for key, v in point.items()},
            distributions=self._distributions,
            intermediate_values=dict(enumerate(scores)),
        )


def empty_study(
    study: Study, name: str | None = None, storage: BaseStorage | None = None
) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        study_name=name,
        storage=storage,
        directions=["maximize" if sign_of(each) > 0 else "minimize" for each in study.objectives],
    )


def rung_scores(study: Study, trial: Trial) -> list[float]:
    """In the objective's direction. With several objectives, Optuna takes no such scores."""
    sign = sign_of(study.objectives[0])
    return [] if study.objectives[1:] else [sign * at.score for at in trial.standings]


def distribution(key: str, values: list[object] | Range) -> BaseDistribution:
    """Listed values are encoded as JSON, since they may be lists and Optuna stores only scalars."""
    if isinstance(values, list):
        return CategoricalDistribution(list(dict.fromkeys(map(json.dumps, values))))
    if is_whole_number(key):
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def decode(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value
