"""Reads where a trial stands at a rung from its validation curve."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nodewise.analysis.study_records import Standing, sign_of
from nodewise.core.specs.run import RunSpec
from nodewise.core.storage.files import read_lines
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import Diverged, UserError
from nodewise.workflow.plan.rungs import pause_step, position

Lines = Sequence[Mapping[str, Any]]


def standing_at(share: float, runs: Sequence[RunSpec], objective: str) -> Standing:
    """The mean over a trial's runs, one for each seed."""
    scores, outlooks = zip(*(_score_and_outlook(share, r, objective) for r in runs), strict=True)
    return Standing(
        step=pause_step(runs[0], share),
        score=statistics.fmean(scores),
        outlook=statistics.fmean(outlooks),
    )


def _score_and_outlook(share: float, run: RunSpec, objective: str) -> tuple[float, float]:
    """The outlook assumes that each doubling of the steps gains as much as the last one did."""
    last, start = pause_step(run, share), run.first_step - 1
    lines = [line for line in read_lines(RunFolder(run.folder).metrics) if line["step"] <= last]
    curve = _curve(run, lines, objective)
    steps, scores = [step - start for step in curve], list(curve.values())
    now = position(run, share) - start
    before = max(now / 2, steps[0])
    score, earlier = (float(np.interp(at, steps, scores)) for at in (now, before))
    if before < now:
        gain = (score - earlier) / math.log2(now / before)
    else:
        # One validation shows no trend, so the training curve's stands in.
        name = "reward/mean" if run.config.method.generates else "train/loss"
        gain = _recent(lines, name, 4) - _recent(lines[: max(1, len(lines) // 2)], name, 2)
    if run.config.train.export == "best" and objective.startswith("eval/"):
        # Such a trial is worth what its best step is.
        best = max([score, *(s for step, s in zip(steps, scores, strict=True) if step <= now)])
        return best, max(best, score + gain * -math.log2(share))
    return score, score + gain * -math.log2(share)


def _curve(run: RunSpec, lines: Lines, objective: str) -> dict[int, float]:
    """By the step of each validation, with a sign under which more is better."""
    name = f"eval/{run.config.method.validation_metric[0]}"
    if objective.startswith("eval/") and any(line.get(objective) is not None for line in lines):
        name = objective
    validated = {n: line for n, line in enumerate(lines, 1) if line.get(name) is not None}
    if not validated:
        raise UserError(f"sweep.prune needs {name}, but {RunFolder(run.folder).metrics} has none.")
    if objective == "train/loss":
        # The validation loss would cut the trial that fits the training data best.
        return {
            validated[end]["step"]: _recent(lines[start:end], objective, 1)
            for start, end in itertools.pairwise([0, *validated])
        }
    if not math.isfinite([*validated.values()][-1][name]):
        raise Diverged(f"{name} is not finite.")
    finite = (line for line in validated.values() if math.isfinite(line[name]))
    return {line["step"]: _recent([line], name, 1) for line in finite}


def _recent(lines: Lines, name: str, parts: int) -> float:
    return sign_of(name) * recent_mean(lines, name, parts)


def recent_mean(lines: Lines, name: str, parts: int) -> float:
    """Over the last of so many parts of the steps."""
    # With carried answers a step may finish no group. It then has no reward, which is not one of 0.
    lines = [line for line in lines if line.get("rollout/finished_groups") != 0] or lines
    return statistics.fmean(line.get(name) or 0 for line in lines[-max(1, len(lines) // parts) :])
