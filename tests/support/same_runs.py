"""Whether runs at two layouts gave the same figures and weights."""

from pytest import approx
from safetensors.torch import load_file

from nodewise.core.storage.files import read_json, read_lines


def _figures(folder):
    lines = [*read_lines(folder.metrics), read_json(folder.evaluation("trained"))]
    varying = (
        "time",
        "timing_s/",
        "perf/",
        "ranks/",
        "stages/",
        "rollout/tail_share",
        "moe/rank_imbalance",
    )
    return [
        {
            key: value
            for key, value in line.items()
            if not (value is None or key.startswith(varying))
        }
        for line in lines
    ]


def assert_same_runs(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for line, wanted in zip(_figures(ours), _figures(theirs), strict=True):
            assert line == approx(wanted, rel=1e-4, abs=1e-5), ours.root.name
        weights = [load_file(folder.export / "model.safetensors") for folder in (ours, theirs)]
        for name, weight in weights[1].items():
            assert (weights[0][name] - weight).abs().mean() < 1e-5, (ours.root.name, name)
