"""What a run learned, and where its time went."""

from collections.abc import Iterator
from typing import Any

from nodewise.analysis.bottlenecks.explanation import explain
from nodewise.analysis.bottlenecks.observation import Observation, observe_run
from nodewise.analysis.estimate.layouts import predict
from nodewise.analysis.estimate.memory import may_record_graphs
from nodewise.analysis.report import charts
from nodewise.analysis.report.outcome import outcome_notes
from nodewise.analysis.report.section import Section
from nodewise.core.config.methods.registry import METHODS
from nodewise.core.storage.files import read_json, read_lines
from nodewise.core.storage.run_folder import RunFolder

# The phase of the trainer's timers in which each part of the planner's prediction is counted.
_TIMED_AS = {
    **dict.fromkeys(("bubble", "uneven_stages", "pipeline_traffic", "data_traffic"), "wait"),
    "tensor_traffic": "compute",
}


def evaluation_rows(metrics: dict[str, dict[str, Any]]) -> list[list[str]]:
    rows = [["", "base", "trained"]]
    forms = {"loss": ".4f", "perplexity": ",.2f", "reward": ".3f", "accuracy": ".1%"}
    if metrics["trained"].get("reward") is not None:
        passes = [name for name in metrics["trained"] if name.startswith("pass@")]
        forms |= dict.fromkeys(["strict_accuracy", "unparsed_share", *passes], ".1%")
    for name, form in forms.items():
        if all(metrics[model].get(name) is not None for model in rows[0][1:]):
            rows.append([name, *(format(metrics[model][name], form) for model in rows[0][1:])])
    return rows


def run_section(folder: RunFolder) -> Section:
    run, steps = observe_run(folder), read_lines(folder.metrics)
    found, metrics = explain([run]), read_json(folder.eval_metrics)
    rows = evaluation_rows(metrics) if metrics and "trained" in metrics else []
    moves = [f"{n} went from {a} to {b}" for n, a, b in rows if n in ("loss", "reward", "accuracy")]
    learned = (
        f"On held-out data, {', and '.join(moves)}." if moves else "It has not been evaluated."
    )
    outcome = list(outcome_notes(folder))
    figures = [
        chart
        for key, title in _curves(run.settings["train.method"]).items()
        for chart in charts.curves(title, key, {key: steps})
    ]
    done = f"{steps[-1]['step']:,} step(s) are done."
    verdict = " ".join(
        [done, learned, *(n for n in outcome if n.startswith("Warning")), found.verdict]
    )
    notes = [note for note in outcome if not note.startswith("Warning")]
    notes += [*_throughput_notes(run), *found.sentences(), *found.caveats]
    advice = [each for _, each in found.advice]
    return Section("run", "Run", verdict, notes, advice, [*figures, *_prediction_charts(run)], rows)


def _throughput_notes(run: Observation) -> Iterator[str]:
    speed = (run.tokens or 0) / run.seconds("step")
    if run.scenario is None:
        yield f"{speed:,.0f} tokens/s, on {run.devices} device(s) with {run.framework}."
        return
    hardware, mfu, planned = run.scenario.hardware, run.mean("perf/mfu"), predict(run.scenario)
    device = hardware.device.name if hardware.is_known else "device"
    yield (
        f"{speed:,.0f} tokens/s{f', {mfu:.0%} MFU' if mfu else ''},"
        f" on {run.devices} x {device} at {planned}."
    )
    if run.scenario.config.eval_tokens and not hardware.is_cpu:
        yield "The measured peak of memory may be evaluation's, whose cache takes what is spare."
    elif may_record_graphs(run.scenario, planned.layout):
        yield "The measured peak of memory may include CUDA graphs, which take what is spare."
    if not hardware.knows_memory:
        yield "The planner has only round figures for this device, so its prediction is rough."


def _prediction_charts(run: Observation) -> Iterator[charts.Chart]:
    if run.scenario is None:
        yield charts.stacked("Time by phase", {"measured": run.phases})
        return
    planned, seconds = predict(run.scenario), dict[str, float]()
    for part, each in planned.seconds.items():
        phase = part if part in run.phases else run.phase_of(_TIMED_AS.get(part, part))
        seconds[phase] = seconds.get(phase, 0) + each
    yield charts.stacked(
        "Time by phase, predicted against measured", {"measured": run.phases, "predicted": seconds}
    )
    if run.scenario.hardware.is_cpu:
        return
    peak = {"peak": max(run.values("perf/max_memory_allocated_gb"))}
    bars = {"measured": peak, "predicted": planned.memory.parts}
    yield charts.stacked("Memory, predicted against measured", bars, "GiB")


def _curves(method: str) -> dict[str, str]:
    """The method's own come first. Another trainer may log those of other methods too."""
    own_first = (METHODS[method], *METHODS.values())
    learned = {key: title for each in own_first for key, title in each.metrics.items()}
    return learned | {"perf/tokens_per_s": "Throughput"}
