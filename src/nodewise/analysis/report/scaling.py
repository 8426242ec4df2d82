"""What a scaling study found."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nodewise.analysis.bottlenecks.explanation import Explanation, describe_phase, explain
from nodewise.analysis.bottlenecks.observation import Observation, observe_run
from nodewise.analysis.report import charts
from nodewise.analysis.report.section import Section
from nodewise.analysis.report.trials import prediction_charts
from nodewise.analysis.study_records import Trial, efficiency, read_study, read_trials, trial_at
from nodewise.core.storage.run_folder import StudyFolder

_MEANING = {"strong": "With the batch kept", "weak": "With the batch grown with the nodes"}
_SCALES_WELL = 0.9


@dataclass(frozen=True)
class ScalingPoint:
    trial: Trial
    run: Observation
    nodes: int
    throughput: float
    efficiency: float


@dataclass(frozen=True)
class Scaling:
    curves: dict[str, list[ScalingPoint]]
    failed: list[Trial]

    @cached_property
    def explanations(self) -> dict[str, Explanation]:
        return {
            name: explain([point.run for point in points])
            for name, points in self.curves.items()
            if points[1:]
        }

    def verdict(self) -> Iterator[str]:
        for name, found in self.explanations.items():
            first, *_, last = self.curves[name]
            text = (
                f"{_MEANING[name]}, {last.nodes} nodes are {last.throughput / first.throughput:.2f}"
                f" times as fast as {first.nodes}, where {last.nodes / first.nodes:.3g} is ideal."
            )
            loses = last.throughput * first.nodes < _SCALES_WELL * first.throughput * last.nodes
            is_named = loses and found.lost(found.bottleneck) > 0
            yield text + f" Most is lost in {describe_phase(found.bottleneck)}." * is_named
        if any(p.efficiency > 1 / _SCALES_WELL for points in self.curves.values() for p in points):
            yield "That is above the ideal, so the fewest nodes were short of memory or disturbed."
        if not self.explanations:
            yield "Too few points ran to give a curve."
        for trial in self.failed:
            yield f"The point {trial} failed: {trial.reason.splitlines()[0][:200]}"

    def rows(self) -> list[list[str]]:
        everyone = [(name, point) for name, points in self.curves.items() for point in points]
        phases = dict.fromkeys(phase for _, point in everyone for phase in point.run.phases)
        rows = [
            ["scaling", "nodes", "batch", "tokens/s", "efficiency", *(f"{p} s" for p in phases)]
        ]
        for name, point in everyone:
            sizes = map(str, (point.nodes, point.trial.point["train.global_batch_size"]))
            seconds = (f"{point.run.phases.get(phase, 0):.3f}" for phase in phases)
            rows.append(
                [name, *sizes, f"{point.throughput:,.0f}", f"{point.efficiency:.0%}", *seconds]
            )
        return rows


def scaling_of(folder: StudyFolder) -> Scaling:
    study, trials = read_study(folder), read_trials(folder)
    assert study is not None
    curves: dict[str, list[ScalingPoint]] = {name: [] for name in study.curves}
    failed = {}
    for name, points in study.curves.items():
        for trial in filter(None, (trial_at(point, trials) for point in points)):
            if trial.value:
                nodes, share = trial.point["cluster.nodes"], efficiency(study, trials, trial) or 0
                run = observe_run(trial.run_folder(folder), f"{nodes} node(s)")
                curves[name].append(ScalingPoint(trial, run, nodes, trial.value, share))
            elif trial.state == "FAIL":
                failed[trial.number] = trial
    return Scaling(curves, list(failed.values()))


def scaling_section(folder: StudyFolder) -> Section:
    scaling = scaling_of(folder)
    everyone = sorted(
        (p for points in scaling.curves.values() for p in points), key=lambda p: p.nodes
    )
    marks = {
        name: [(p.nodes, p.throughput, f"{p.efficiency:.0%}") for p in points]
        for name, points in scaling.curves.items()
    }
    ideal = [(p.nodes, everyone[0].throughput * p.nodes / everyone[0].nodes, "") for p in everyone]
    bars = {
        f"{name}, {point.run.name}": point.run.phases
        for name, points in scaling.curves.items()
        for point in points
    }
    figures = [
        charts.against_ideal("Scaling against the ideal", marks, ideal),
        charts.stacked("Time by phase", bars),
        *prediction_charts([point.trial for point in everyone]),
    ]
    verdict, *notes = scaling.verdict()
    advice = []
    for name, found in scaling.explanations.items():
        pairs = list(zip(found.findings, found.sentences(), strict=True))
        told = [text for finding, text in pairs if finding.cause != "undecided"]
        notes += [f"{name.capitalize()} scaling. {text}" for text in told or found.sentences()]
        advice += [each for _, each in found.advice if name == "strong"]
    notes.append("Weak scaling grows the global batch, which changes what is learned.")
    return Section("scale", "Scaling", verdict, notes, advice, figures, scaling.rows())
