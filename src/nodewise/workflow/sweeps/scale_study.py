"""Measures a scaling study's points, in the allocation that this job holds."""

from nodewise.analysis.estimate.calibration import scenario_of
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.plan.scaling_points import run_at
from nodewise.workflow.sweeps.trial import TrialRun
from nodewise.workflow.sweeps.trial_store import Ledger


def measure_points(job: Job) -> None:
    assert job.plan.scale is not None
    ledger = Ledger(job.plan, job.name)
    with ledger.at_work(job.note):
        for point in job.plan.scale.points:
            with ledger.turn() as (_, trials):
                if point in ledger.tried(trials):
                    continue
                trial = ledger.add(trials, point)
            if (run := run_at(job.plan.run, point)).is_mcore:
                trial.expect(scenario_of(run))
            TrialRun(job, ledger.folder, trial, run).time()
    ledger.conclude()
