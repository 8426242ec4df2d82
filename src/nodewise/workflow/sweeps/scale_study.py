"""Measures a scaling study's points, in the allocation that this job holds."""

from nodewise.analysis.estimate.calibration import scenario_of
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.plan.scaling_points import run_at
from nodewise.workflow.sweeps.trial import TrialRun
from nodewise.workflow.sweeps.trial_store import TrialStore


def measure_points(job: Job) -> None:
    assert job.plan.scale is not None
    store = TrialStore(job.plan, job.name)
    with store.running_trials(job.note):
        for point in job.plan.scale.points:
            with store.transaction() as (_, trials):
                if point in store.tried(trials):
                    continue
                trial = store.add(trials, point)
            if (run := run_at(job.plan.run, point)).is_mcore:
                trial.record_prediction(scenario_of(run))
            TrialRun(job, store.folder, trial, run).time()
    store.conclude()
