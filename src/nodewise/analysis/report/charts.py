"""Charts as the JSON that plotly.js draws."""

import html
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

Chart = dict[str, Any]
# A point's x and y, and the text to show at it.
Mark = tuple[Any, Any, str]

_MOST_POINTS = 1000
_GUIDE = {"mode": "lines", "line": {"dash": "dot", "color": "#888"}}


def _text(text: str) -> str:
    """Escapes tags, which plotly.js would read. Quotes stay, as it does not know `&quot;`."""
    return html.escape(text, quote=False)


def _chart(title: str, traces: list[dict[str, Any]], x: Chart, y: Chart, **layout: Any) -> Chart:
    axes = {"xaxis": x | {"automargin": True}, "yaxis": y | {"automargin": True}}
    for trace in traces:
        trace["name"] = _text(trace["name"])
    return {
        "title": title,
        "data": traces,
        "layout": axes | {"showlegend": len(traces) > 1} | layout,
    }


def _axis(title: str, **more: Any) -> Chart:
    return {"title": {"text": _text(title)}, **more}


def curves(title: str, key: str, runs: Mapping[str, Sequence[Mapping[str, Any]]]) -> list[Chart]:
    """One chart, or none if no step has the key. A long run is averaged over windows of steps."""
    traces = []
    for name, steps in runs.items():
        points = [(step["step"], step[key]) for step in steps if step.get(key) is not None]
        width = math.ceil(len(points) / _MOST_POINTS) or 1
        stretches = [points[start : start + width] for start in range(0, len(points), width)]
        x, y = ([fmean(point[axis] for point in each) for each in stretches] for axis in (0, 1))
        mode = "lines" if len(x) > 30 else "lines+markers"
        traces += [{"name": name, "x": x, "y": y, "mode": mode}] * bool(x)
    floor = {"rangemode": "tozero"} if key.startswith("perf/") else {}
    return [_chart(title, traces, _axis("step"), _axis(key, **floor))] if traces else []


def stacked(
    title: str, bars: Mapping[str, Mapping[str, float]], unit: str = "seconds a step"
) -> Chart:
    parts = dict.fromkeys(part for bar in bars.values() for part, size in bar.items() if size)
    traces = [
        {
            "name": part,
            "type": "bar",
            "orientation": "h",
            "y": [*map(_text, bars)],
            "x": [b.get(part, 0) for b in bars.values()],
        }
        for part in parts
    ]
    rows = {"type": "category", "autorange": "reversed"}
    return _chart(title, traces, _axis(unit), rows, barmode="stack", showlegend=True)


def side_by_side(title: str, bars: Mapping[str, Mapping[str, float]], unit: str) -> Chart:
    chart = stacked(title, bars, unit)
    chart["layout"]["barmode"] = "group"
    return chart


def scatter(title: str, x: str, y: str, groups: Mapping[str, Sequence[Mark]]) -> Chart:
    across = [mark[0] for marks in groups.values() for mark in marks]
    is_number = all(isinstance(value, int | float) for value in across)
    is_wide = is_number and bool(across) and 0 < 20 * min(across) < max(across)
    kind: Chart = {"rangemode": "tozero"} if is_number else {"type": "category"}
    if is_wide:
        kind = {"type": "log", "exponentformat": "e"}
    traces = [
        _marks(name, marks if is_number else [(_text(str(a)), b, c) for a, b, c in marks])
        for name, marks in groups.items()
        if marks
    ]
    return _chart(title, traces, _axis(x, **kind), _axis(y))


def against_prediction(title: str, unit: str, marks: Sequence[Mark]) -> Chart:
    most = 1.05 * max((max(a, b) for a, b, _ in marks), default=1)
    traces = [_marks("trials", marks), {"name": "exact", "x": [0, most], "y": [0, most], **_GUIDE}]
    return _chart(title, traces, _axis(f"predicted, {unit}"), _axis(f"measured, {unit}"))


def against_ideal(
    title: str, measured: Mapping[str, Sequence[Mark]], ideal: Sequence[Mark]
) -> Chart:
    traces = [_marks(name, marks) | {"mode": "lines+markers"} for name, marks in measured.items()]
    nodes = _axis("nodes", tickvals=[mark[0] for mark in ideal])
    return _chart(
        title,
        [*traces, _marks("ideal", ideal) | _GUIDE],
        nodes,
        _axis("tokens/s", rangemode="tozero"),
    )


def _marks(name: str, marks: Sequence[Mark]) -> dict[str, Any]:
    x, y, texts = ([mark[place] for mark in marks] for place in range(3))
    texts = [_text(text) for text in texts]
    return {"name": name, "x": x, "y": y, "text": texts, "mode": "markers", "marker": {"size": 10}}
