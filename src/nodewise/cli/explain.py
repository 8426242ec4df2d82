"""`nodewise explain`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodewise.analysis.bottlenecks.explanation import Explanation, explain
from nodewise.analysis.bottlenecks.observation import Observation, observe_log, observe_run
from nodewise.analysis.report.scaling import scaling_of
from nodewise.analysis.report.text import advice_lines, table
from nodewise.cli.runs import find_run
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError


def show_explanation(
    names: Sequence[str], devices: str | None, results: Path, as_json: bool
) -> None:
    counts = _counts(devices, len(names))
    runs = [run for pair in zip(names, counts, strict=True) for run in _observe(*pair, results)]
    found = explain(runs)
    print(json.dumps(found.as_json()) if as_json else "\n".join(_lines(found, runs)))


def _counts(devices: str | None, runs: int) -> Sequence[int | None]:
    if devices is None:
        return [None] * runs
    words = [word.strip() for word in devices.split(",")]
    if len(words) != runs or not all(word.isdecimal() and int(word) for word in words):
        raise UserError(f"--devices {devices}: give a count above 0 for each of the {runs} run(s).")
    return list(map(int, words))


def _observe(name: str, devices: int | None, results: Path) -> list[Observation]:
    """A folder with only a scaling study stands for the points of its strong curve."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix not in (".yaml", ".yml"):
        return [observe_log(path, devices)]
    folder = RunFolder(path) if RunFolder(path).setup.exists() else find_run(name, results)
    has_only_points = folder.scale.study.exists() and not folder.setup.exists()
    if has_only_points and (points := scaling_of(folder.scale).curves["strong"]):
        return [point.run for point in points]
    run = observe_run(folder)
    if devices and devices != run.devices:
        raise UserError(f"--devices gives {name} {devices}, but it ran on {run.devices}.")
    return [run]


def _lines(found: Explanation, runs: list[Observation]) -> Iterator[str]:
    yield f"{found.verdict}\n"
    rows = [["seconds", *(f"{Path(run.name).name} ({run.devices or '?'})" for run in runs), "lost"]]
    for phase in found.run.phases:
        cells = (f"{run.phases[phase]:,.3f}" if phase in run.phases else "" for run in runs)
        rows.append([phase, *cells, f"{found.lost(phase):,.3f}" if found.lost(phase) else ""])
    yield from table([*rows, ["all", *(f"{run.total_s:,.3f}" for run in runs), ""]])
    advice = [line for _, each in found.advice for line in advice_lines(each)]
    for group in (list(found.sentences()), advice, found.caveats):
        yield from ["", *group] if group else ()
