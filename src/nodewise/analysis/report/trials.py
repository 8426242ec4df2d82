"""The charts that a sweep and a scaling study share."""

from nodewise.analysis.report import charts
from nodewise.analysis.study_records import Trial


def prediction_charts(trials: list[Trial]) -> list[charts.Chart]:
    """Predicted against measured. Each prediction was made before its trial, from earlier ones."""
    speeds = [(t.predicted_throughput, t.values.get("throughput"), str(t)) for t in trials]
    sizes = [(t.predicted_memory_gb, t.memory_gb, str(t)) for t in trials]
    kinds = (("Throughput", "tokens/s", speeds), ("Memory", "GiB", sizes))
    return [
        charts.against_prediction(f"{name}, predicted against measured", unit, known)
        for name, unit, marks in kinds
        if (known := [mark for mark in marks if mark[0] and mark[1]])
    ]
