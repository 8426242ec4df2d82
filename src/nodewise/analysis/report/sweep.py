"""What a sweep found."""

from collections.abc import Iterator

from nodewise.analysis.bottlenecks.observation import observe_run
from nodewise.analysis.report import charts
from nodewise.analysis.report.section import Section
from nodewise.analysis.report.trials import prediction_charts
from nodewise.analysis.study_records import Study, Trial, read_study, read_trials
from nodewise.core.config.schema import effect_of
from nodewise.core.storage.files import read_lines
from nodewise.core.storage.run_folder import StudyFolder

_DRAWN = 8


def sweep_verdict(folder: StudyFolder) -> list[str]:
    study, trials = read_study(folder), read_trials(folder)
    assert study is not None
    if not (ranking := study.ranking(trials)):
        return ["No trial has succeeded."]
    values = ", ".join(_shown(name, value) for name, value in ranking[0].values.items())
    return [
        f"The best is trial {ranking[0].number} ({ranking[0]}): {values}.",
        *_notes(study, trials),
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
    varied = [key for key in best.point if any(t.point[key] != best.point[key] for t in trials)]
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


def _shown(name: str, value: float) -> str:
    return f"{value:,.0f} tokens/s" if name == "throughput" else f"{name} {value:.4g}"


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
        steps = {name: read_lines(place.metrics) for name, place in places.items()}
        rewards = charts.curves("Reward of the best", "reward/mean", steps)
        figures += rewards or charts.curves("Training loss of the best", "train/loss", steps)
    phases = {name: observe_run(place).phases for name, place in places.items()}
    figures += [charts.stacked("Time by phase", phases), *prediction_charts(measured)]
    rows = [["trial", "point", "state", *study.objectives, "GiB", "note"]]
    for trial in trials:
        values = [
            _shown(n, trial.values[n]).removeprefix(f"{n} ") if trial.values else ""
            for n in study.objectives
        ]
        note = trial.reason.partition("\n")[0][:200]
        rows.append(
            [str(trial.number), str(trial), trial.state, *values, str(trial.memory_gb or ""), note]
        )
    verdict, *notes = sweep_verdict(folder)
    return Section("sweep", "Sweep", verdict, notes, [], figures, rows)
