"""A comparison as rows: for `comparison.csv`, for JSON, and for people to read."""

from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from nodewise.analysis.comparison.compare import Comparison, StageComparison
from nodewise.analysis.comparison.groups import Group, canonical, is_seed, settings_of
from nodewise.analysis.comparison.intervals import LEVEL, Estimate, mean_interval
from nodewise.analysis.comparison.verdict import CONFIDENCE, interval_text
from nodewise.analysis.report.text import table
from nodewise.analysis.value_text import value_text

_STATISTICS = ("n", "mean", "std", "ci_low", "ci_high")
_TERMINAL_ROWS, _TERMINAL_METRICS = 10, 3


def summary(group: Group, metric: str) -> dict[str, Any]:
    if not (values := list(group.values(metric).values())):
        return dict.fromkeys(_STATISTICS) | {"n": 0}
    found = mean_interval(values)._asdict() | {"std": stdev(values) if values[1:] else None}
    return {name: found[name] for name in _STATISTICS}


def csv_rows(comparison: Comparison) -> Iterator[list[Any]]:
    """Combinations that share a stage's runs each have a row, with the same figures."""
    record = comparison.record
    keys = [key for key in record.keys if not is_seed(key)]
    members = {member.folder: member for member in record.members}
    combinations = {canonical(settings_of(each.point)): each for each in record.variants}
    yield [*keys, "stage", "metric", *_STATISTICS]
    for stage in comparison.stages:
        groups = {canonical(group.point): group for group in stage.groups}
        for metric in stage.metrics:
            for variant in combinations.values():
                group = groups[canonical(settings_of(members[variant.runs[stage.name]].point))]
                cells = [value_text(variant.point[key]) for key in keys]
                yield [*cells, stage.name, metric, *summary(group, metric).values()]


def as_json(comparison: Comparison) -> dict[str, Any]:
    stages = [_stage_json(stage) for stage in comparison.stages]
    return {"level": LEVEL, "keys": comparison.record.keys, "stages": stages}


def _stage_json(stage: StageComparison) -> dict[str, Any]:
    gaps = {
        id(group): {name: each and each._asdict() for name, each in gap._asdict().items()}
        for group, gap in stage.gaps
    }
    variants = [
        {
            "point": group.point,
            "runs": [str(run.folder.root) for run in group.runs],
            "metrics": {metric: summary(group, metric) for metric in stage.metrics},
            "minus_leader": gaps.get(id(group)),
        }
        for group in stage.ranked
    ]
    return {
        "stage": stage.name,
        "metric": stage.verdict.metric,
        "outcome": stage.verdict.outcome,
        "winners": [group.point for group in stage.verdict.winners],
        "verdict": stage.verdict.text,
        "notes": list(stage.notes()),
        "left_out": stage.left_out,
        "variants": variants,
    }


def terminal_lines(comparison: Comparison) -> Iterator[str]:
    for number, stage in enumerate(comparison.stages):
        yield from [""] * bool(number)
        if len(comparison.stages) > 1:
            yield f"Stage {stage.name}"
        if stage.main_metrics:
            rows = mean_rows(stage, stage.main_metrics[:_TERMINAL_METRICS])
            yield from table(rows[: _TERMINAL_ROWS + 1])
            if (more := len(rows) - 1 - _TERMINAL_ROWS) > 0:
                yield f"  and {more} more variant(s)"
        yield stage.verdict.text
        yield from stage.notes()


def mean_rows(stage: StageComparison, metrics: Sequence[str]) -> list[list[str]]:
    """The first metric has its spread and interval, and the others only their means."""
    rows = [["variant", "seeds", metrics[0], "std", f"{CONFIDENCE} interval", *metrics[1:]]]
    for group in stage.ranked:
        first, *others = (summary(group, metric) for metric in metrics)
        interval = interval_text(Estimate(0, 0, first["ci_low"], first["ci_high"]), ".4f")
        figures = [_number(first["mean"]), _number(first["std"]), interval]
        rows.append([group.label, str(first["n"]), *figures, *(_number(x["mean"]) for x in others)])
    return rows


def gap_rows(stage: StageComparison) -> list[list[str]]:
    rows = [["variant", "difference", "over seeds", "over validation samples"]]
    for group, (over_seeds, over_samples) in stage.gaps:
        paired = interval_text(over_samples) if over_samples else ""
        rows.append([group.label, f"{over_seeds.mean:+.4f}", interval_text(over_seeds), paired])
    return rows


def gain_rows(stage: StageComparison) -> list[list[str]]:
    rows = [["variant", "metric", "base", "trained", "change", f"{CONFIDENCE} interval"]]
    for metric in stage.main_metrics:
        for group in stage.ranked:
            if gains := group.gains(metric):
                values, gain = group.values(metric), mean_interval(list(gains.values()))
                after = fmean(values[seed] for seed in gains)
                figures = [_number(after - gain.mean), _number(after), f"{gain.mean:+.4f}"]
                rows.append([group.label, metric, *figures, interval_text(gain)])
    return rows


def _number(value: float | None) -> str:
    # Adding 0 turns the -0.0 of a rounded difference into 0.0.
    return "" if value is None else f"{round(value, 4) + 0:.4f}"
