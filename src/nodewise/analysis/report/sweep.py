"""What a sweep found."""

import html
import statistics
from collections.abc import Iterator
from typing import Any

from nodewise.analysis.bottlenecks.observation import observe_run
from nodewise.analysis.report import charts
from nodewise.analysis.report.section import Section
from nodewise.analysis.report.trials import prediction_charts
from nodewise.analysis.study_records import (
    Study,
    Trial,
    read_study,
    read_trials,
    short,
    shown_value,
    sign_of,
)
from nodewise.core.config.schema import effect_of
from nodewise.core.storage.files import read_lines
from nodewise.core.storage.run_folder import StudyFolder

_DRAWN, _PRUNED_DRAWN = 8, 64


def sweep_verdict(folder: StudyFolder) -> list[str]:
    study, trials = read_study(folder), read_trials(folder)
    assert study is not None
    if not (ranking := study.ranking(trials)):
        return ["No trial has succeeded."]
    kept = study.exported == ranking[0].number and folder.export.exists()
    whose = f" with seed {next(iter(ranking[0].by_seed))}" if ranking[0].by_seed else ""
    return [
        f"The best is trial {ranking[0].number} ({ranking[0]}): {ranking[0].shown_values}.",
        *_notes(study, trials),
        *[f"Its model{whose} is in sweep/{folder.export.name}."] * kept,
    ]


def _notes(study: Study, trials: list[Trial]) -> Iterator[str]:
    best, *others = study.ranking(trials)
    if study.objectives[1:]:
        front = ", ".join(str(trial.number) for trial in study.pareto_front(trials))
        yield f"That is by {study.objectives[0]}. Trials that no other beats in all: {front}."
    if study.only_times and others:
        lead = (best.value or 0) / (others[0].value or 1) - 1
        text = f"It leads trial {others[0].number} by {lead:.1%}"
        if min(best.measurements) <= max(others[0].measurements):
            yield f"{text}, which is within the noise of their launches: either will do."
        else:
            yield f"{text}, in each of {len(best.measurements)} launch(es)."
    if len(best.by_seed) > 1:
        yield _over_seeds(study, best, others[0] if others else None)
    if pruned := [t.standings[-1].step for t in trials if t.state == "PRUNED" and t.standings]:
        counts = ", ".join(f"{pruned.count(step)} at step {step}" for step in sorted({*pruned}))
        yield f"{len(pruned)} trial(s) were pruned by their curves: {counts}."
    varied = [key for key in best.point if any(t.point[key] != best.point[key] for t in trials)]
    if "seed" in varied and not study.only_times:
        yield "The trials differ in their seed, and a seed wins only by luck. Use sweep.seeds."
    learned = [key for key in varied if effect_of(key) == "result"]
    if "train.global_batch_size" in learned and not study.only_times:
        yield "The global batch size changes what is learned; it was swept because you asked."
    elif learned and study.only_times:
        yield f"{' and '.join(learned)} changes what is learned, and only speed was compared."
    elif study.only_times:
        yield "The global batch size changes what is learned, so it was not swept."
    hours = sum(trial.device_seconds for trial in trials) / 3600
    limit = ", and sweep.device_hours allowed no more" if study.is_over_budget else ""
    yield f"{len(trials)} trial(s) took {hours:.3g} device-hours{limit}."
    if tight := [str(t.number) for t in trials if t.is_tight and t.state == "COMPLETE"]:
        how = "win only if no other ran" if best.is_tight else "were passed over"
        yield f"Trials {', '.join(tight)} may run out of memory on the longest samples, and {how}."
    if study.too_large:
        yield f"The planner left out {study.too_large} point(s) as too large for the device."


def _over_seeds(study: Study, best: Trial, second: Trial | None) -> str:
    name, count = study.objectives[0], len(best.by_seed)
    text = f"That is the mean of {count} seeds, whose standard deviation is {_spread(best, name)}."
    if second is None:
        return text
    sign = sign_of(name)
    leads = [sign * (own[name] - second.by_seed[seed][name]) for seed, own in best.by_seed.items()]
    ahead = sum(lead > 0 for lead in leads)
    text += f" It leads trial {second.number} by {statistics.fmean(leads):.2g} on average"
    return f"{text}, and is ahead with {ahead} of the {count} seeds."


def _spread(trial: Trial, name: str) -> str:
    values = [each[name] for each in trial.by_seed.values()]
    return f"{statistics.stdev(values):.2g}" if values[1:] else ""


def _validation_curves(
    folder: StudyFolder, study: Study, trials: list[Trial]
) -> list[charts.Chart]:
    """The best trials', and dotted the pruned ones', each as the mean over its seeds."""
    pruned = [trial for trial in trials if trial.state == "PRUNED"]
    pruned.sort(key=lambda trial: -len(trial.standings))
    drawn = [*study.ranking(trials)[:_DRAWN], *pruned[:_PRUNED_DRAWN]]
    lines = {t.number: [read_lines(r.metrics) for r in t.run_folders(folder)] for t in drawn}
    for key, title in (("eval/reward", "Validation reward"), ("eval/loss", "Validation loss")):
        means = {t.number: found for t in drawn if (found := _mean_curve(lines[t.number], key))}
        if not means:
            continue
        (chart,) = charts.curves(title, key, {f"trial {n}": curve for n, curve in means.items()})
        shown = (trial for trial in drawn if trial.number in means)
        for trace, trial in zip(chart["data"], shown, strict=True):
            if trial in pruned:
                trace |= {"name": "pruned", "legendgroup": "pruned", "mode": "lines+markers"}
                trace |= {"line": {"dash": "dot", "color": "#999", "width": 1}, "zorder": -1}
                trace["showlegend"] = not any(t.get("showlegend") for t in chart["data"])
            trace["hovertext"] = html.escape(f"trial {trial.number}: {trial}", quote=False)
        return [chart]
    return []


def _mean_curve(runs: list[list[dict[str, Any]]], key: str) -> list[dict[str, Any]]:
    curves = [{s["step"]: s[key] for s in steps if s.get(key) is not None} for steps in runs]
    shared = (step for step in curves[0] if all(step in curve for curve in curves))
    return [{"step": step, key: statistics.fmean(c[step] for c in curves)} for step in shared]


def _rows(study: Study, trials: list[Trial]) -> list[list[str]]:
    keys = list(trials[0].point) if trials else []
    rows = [["trial", *keys, "state", *study.objectives, "GiB", "note"]]
    for trial in trials:
        values = [
            " ± ".join(filter(None, [shown_value(name, trial.values[name]), _spread(trial, name)]))
            if trial.values
            else ""
            for name in study.objectives
        ]
        rows.append(
            [
                str(trial.number),
                *(short(trial.point[key]) for key in keys),
                trial.state,
                *(v.removeprefix(f"{n} ") for n, v in zip(study.objectives, values, strict=True)),
                str(trial.memory_gb or ""),
                trial.reason.partition("\n")[0][:200] or "the best" * (trial.number == study.best),
            ]
        )
    return rows


def sweep_section(folder: StudyFolder) -> Section:
    study, trials = read_study(folder), read_trials(folder)
    assert study is not None
    measured, first = [trial for trial in trials if trial.values], study.objectives[0]
    front = study.pareto_front(trials)

    def scatter(title: str, x: str, y: str) -> charts.Chart:
        def at(trial: Trial, name: str) -> float | None:
            return (trial.values | trial.point | {"memory, GiB": trial.memory_gb}).get(name)

        others = [trial for trial in measured if trial not in front]
        groups = {"front" if front[1:] else "best": front, "others": others}
        points = {
            name: [(at(t, x), at(t, y), f"trial {t.number}: {t}") for t in group]
            for name, group in groups.items()
        }
        return charts.scatter(title, x, y, points)

    figures = [
        scatter(f"{first.replace('throughput', 'Throughput')} against memory", "memory, GiB", first)
    ]
    figures += [scatter(f"{name} against {first}", first, name) for name in study.objectives[1:]]
    if not study.only_times and measured:
        figures += [scatter(f"{first} by {key}", key, first) for key in measured[0].point]
    places = {f"trial {t.number}": t.run_folder(folder) for t in study.ranking(trials)[:_DRAWN]}
    if not study.only_times:
        figures[:0] = _validation_curves(folder, study, trials)
        steps = {name: read_lines(place.metrics) for name, place in places.items()}
        rewards = charts.curves("Reward of the best", "reward/mean", steps)
        figures += rewards or charts.curves("Training loss of the best", "train/loss", steps)
    phases = {name: observe_run(place).phases for name, place in places.items()}
    figures += [charts.stacked("Time by phase", phases), *prediction_charts(measured)]
    verdict, *notes = sweep_verdict(folder)
    return Section("sweep", "Sweep", verdict, notes, [], figures, _rows(study, trials))
