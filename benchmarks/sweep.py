"""A sweep beside the full grid of its space: python -m benchmarks.sweep CONFIG...

The sweep goes first, so that the grid teaches the planner nothing. Use an empty `results_dir`.
"""

import subprocess
import sys
from pathlib import Path

from nodewise.analysis.study_records import Trial, read_study, read_trials
from nodewise.core.config import loader
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.plan.make_plan import make_plan
from nodewise.workflow.sweeps.trial import TrialRun


def _describe(trial: Trial) -> str:
    speeds = " and ".join(f"{speed:,.0f}" for speed in trial.measurements)
    outcome = trial.reason or f"{speeds} tokens/s, {trial.memory_gb} GiB"
    return f"{trial}: {outcome}, {trial.device_seconds:.0f} s"


def main(files: list[Path]) -> None:
    subprocess.run([sys.executable, "-m", "nodewise", "sweep", *map(str, files)], check=True)
    plan = make_plan(loader.load(files), {"sweep"}, on_slurm=False)
    study, swept = read_study(plan.folder.sweep), read_trials(plan.folder.sweep)
    assert study is not None and plan.sweep is not None
    job, folder, grid = Job(plan, "sweep"), plan.folder.study_of("grid"), []
    for point in plan.sweep.grid():
        if not plan.sweep.why_invalid(point):
            grid.append(trial := Trial(number=len(grid), point=point))
            TrialRun(job, folder, trial, plan.sweep.run_at(point)).time()
    for title, trials in (("The sweep", swept), ("The grid", grid)):
        print(f"\n{title}", *map(_describe, trials), sep="\n  ")
    winner, best = study.ranking(swept)[0], study.ranking(grid)[0]
    # Both speeds are the grid's, so the sweep's own luck does not count.
    speed = next(trial.value for trial in grid if trial.point == winner.point) or 0
    ours, whole = (sum(trial.device_seconds for trial in each) for each in (swept, grid))
    print(f"\nThe grid's best of {len(grid)}: {best}\nThe sweep's winner: {winner}")
    print(f"It is {1 - speed / (best.value or 1):.1%} slower.")
    print(f"It took {ours:.0f} of the grid's {whole:.0f} device-seconds, {ours / whole:.0%}.")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
