"""A sweep beside the full grid of its space: python -m benchmarks.sweep CONFIG...

The sweep goes first, so that the grid teaches the planner nothing. Use an empty `results_dir`.
"""

import subprocess
import sys
from pathlib import Path

from nodewise.config import loader
from nodewise.pipeline.job import Job
from nodewise.pipeline.make_plan import make_plan
from nodewise.tuning.records import Trial, read_study, read_trials
from nodewise.tuning.trial import TrialRun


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
            print(f"{trial}: {trial.reason or f'{trial.value:,.0f} tokens/s'}", flush=True)
    winner, best = study.ranking(swept)[0], study.ranking(grid)[0]
    # Both speeds are the grid's, so the sweep's own luck does not count.
    speed = next(trial.value for trial in grid if trial.point == winner.point) or 0
    ours, whole = (sum(trial.device_seconds for trial in each) for each in (swept, grid))
    print(f"\nThe grid's best of {len(grid)}: {best}\nThe sweep's winner: {winner}")
    print(f"It is {1 - speed / (best.value or 1):.1%} slower.")
    print(f"It took {ours:.0f} of the grid's {whole:.0f} device-seconds, {ours / whole:.0%}.")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
