"""The planner beside published multi-GPU measurements: python -m benchmarks.published."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nodewise.analysis.estimate.hardware import hardware_of
from nodewise.analysis.estimate.layouts import predict
from nodewise.analysis.estimate.scenario import Lengths, Scenario
from nodewise.core.config.schema import Config
from nodewise.core.specs.architecture import Architecture, Rope

_PER_NODE = 8


def predictions() -> Iterator[tuple[dict[str, Any], float]]:
    """Each row, with its predicted tokens a second for each device. Nothing is calibrated."""
    table = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
    for row in table["rows"]:
        shape = table["models"][row["model"]]
        model = Architecture(
            **shape,
            model_type="llama",
            head_dim=shape["hidden_size"] // shape["num_attention_heads"],
            max_position_embeddings=row["length"],
            rope=Rope(rope_type="default", rope_theta=5e5),
            qkv_bias=False,
            qk_norm=False,
        )
        sizes = {key: row[key] for key in ("global_batch_size", "micro_batch_size")}
        nodes = {"nodes": row["devices"] // _PER_NODE, "devices_per_node": _PER_NODE}
        config = Config.model_validate(
            {
                "model": {"path": "-"},
                "data": {"train": "-", "max_length": row["length"]},
                "train": {"method": "pretrain", **sizes},
                "parallel": {k: row[k] for k in ("tensor", "pipeline", "interleave", "recompute")},
                "cluster": {"device": row["device"], **nodes},
            }
        )
        scenario = Scenario(model, config, Lengths.full(config), hardware_of(config.cluster, []))
        yield row, predict(scenario).tokens_per_s / row["devices"]


def main() -> None:
    print("| Source | Model | Devices | TP x PP | Published | Predicted | Step time error |")
    print("|---|---|--:|--:|--:|--:|--:|")
    errors = []
    for row, speed in predictions():
        errors.append(row["tokens_per_s_per_device"] / speed - 1)
        print(
            f"| {row['source']} | {row['model']} | {row['devices']} {row['device']}"
            f" | {row['tensor']} x {row['pipeline']} | {row['tokens_per_s_per_device']:,.0f}"
            f" | {speed:,.0f} | {errors[-1]:+.1%} |"
        )
    sizes = [abs(error) for error in errors]
    within = sum(size <= 0.2 for size in sizes)
    print(f"\nMean {statistics.fmean(sizes):.1%}, worst {max(sizes):.1%}; {within} within 20%.")


if __name__ == "__main__":
    main()
