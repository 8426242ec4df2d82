"""One job's part in a sweep: it takes trials one after another, in the allocation that it holds."""

import statistics

from nodewise.analysis.study_records import Study, Trial
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.sweeps.search import Search
from nodewise.workflow.sweeps.shortlist import Shortlist
from nodewise.workflow.sweeps.trial import TrialRun
from nodewise.workflow.sweeps.trial_store import TrialStore

# Shares of the best throughput. A trial below the first is pruned, and one above the second may
# still win.
_PRUNED_BELOW, _LEADS_ABOVE = 0.7, 0.9
_LEADERS, _MOST_REPEATS = 2, 4
# The planner chooses half of a throughput sweep's trials, and at least so many.
_PLANNED = 4


def run_trials(job: Job) -> None:
    store = TrialStore(job.plan, job.name)
    with store.running_trials(job.note):
        sweep = _Sweep(job, store)
        sweep.search()
        if job.plan.run.config.sweep.only_times:
            sweep.confirm_leaders()


class _Sweep:
    def __init__(self, job: Job, store: TrialStore) -> None:
        assert job.plan.sweep is not None
        self._job, self._store, self._spec = job, store, job.plan.sweep
        self._settings, self._shortlist = job.plan.run.config.sweep, Shortlist(self._spec)

    def search(self) -> None:
        while True:
            with self._store.transaction() as (study, trials):
                trial = self._next(study, trials)
                study.too_large, ranking = self._shortlist.too_large, study.ranking(trials)
            if trial is None:
                return
            if self._job.cause:
                raise self._job.interruption()
            if study.only_times:
                best = next((each.value for each in ranking if not each.is_tight), None)
                self._runner(trial).time(_PRUNED_BELOW * (best or 0))
            else:
                self._runner(trial).train(study.objectives)
            self._shortlist.update()
            trial.is_tight = study.only_times and self._shortlist.is_tight(trial.point)
            trial.save(self._store.folder)

    def confirm_leaders(self) -> None:
        """Measures the best trials again, until each has two measurements or one is far ahead."""
        for _ in range(_MOST_REPEATS):
            with self._store.transaction() as (study, trials):
                first = study.ranking(trials)[:_LEADERS]
                close = [t for t in first if (t.value or 0) >= _LEADS_ABOVE * (first[0].value or 0)]
                unsure = [trial for trial in close if len(trial.measurements) < 2]
                if len(close) < 2 or not unsure or not self._can_afford(study, trials, 1):
                    return
            self._runner(unsure[0]).time_again()

    def _runner(self, trial: Trial) -> TrialRun:
        return TrialRun(self._job, self._store.folder, trial, self._spec.run_at(trial.point))

    def _next(self, study: Study, trials: list[Trial]) -> Trial | None:
        store, settings, shortlist = self._store, self._settings, self._shortlist
        search = Search(
            self._spec, store.folder.journal, study, trials, self._job.plan.run.config.seed
        )
        if waiting := next((trial for trial in trials if trial.state == "WAITING"), None):
            return store.take(waiting)
        tried = store.tried(trials)
        # Once there are two trials to tell apart, the budget for measuring both again is reserved.
        launches = 1 + _LEADERS * (study.only_times and len(study.ranking(trials)) >= _LEADERS)
        if len(tried) >= settings.trials or not self._can_afford(study, trials, launches):
            return None
        is_planned = study.only_times and len(tried) < max(_PLANNED, settings.trials // 2)
        proposal = search.propose(
            tried, shortlist.allows, shortlist.best_first() if is_planned else []
        )
        if proposal is None:
            return None
        trial = store.add(trials, proposal[1], proposal[0])
        if shortlist.can_predict:
            trial.record_prediction(shortlist.scenario_at(trial.point))
        trial.save(store.folder)
        return trial

    def _can_afford(self, study: Study, trials: list[Trial], launches: int) -> bool:
        """Whether the budget allows these launches.

        Until a trial has finished, they count as free.
        """
        if self._settings.device_hours is None:
            return True
        costs = [t.device_seconds / max(1, len(t.measurements)) for t in study.ranking(trials)]
        each = statistics.fmean(costs or [0])
        spent = sum(max(t.device_seconds, each * t.is_open) for t in trials)
        can = spent + launches * each <= 3600 * self._settings.device_hours
        study.is_over_budget |= not can
        return can
