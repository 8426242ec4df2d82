"""A prediction for one layout, and for every valid one."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nodewise.analysis.estimate.generation import generation_seconds
from nodewise.analysis.estimate.memory import Memory, capacity_gb, predict_memory
from nodewise.analysis.estimate.scenario import Scenario, stages_of
from nodewise.analysis.estimate.timing import extra_seconds, passes_of, update_seconds
from nodewise.core.config.schema import Config
from nodewise.models.layout import Layout, divisors, layout_of, tensor_sizes

RECOMPUTE = ("none", "selective", "full")
_KEYS = (
    *("parallel.tensor", "parallel.pipeline", "parallel.interleave", "parallel.stage_layers"),
    *("parallel.recompute", "parallel.recompute_layers", "train.micro_batch_size"),
)


@dataclass(frozen=True)
class Prediction:
    config: Config
    layout: Layout
    memory: Memory
    fits: bool
    seconds: dict[str, float]
    tokens_per_s: float

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())

    def changes_from(self, config: Config) -> dict[str, Any]:
        own = {key: self.config.value(key) for key in _KEYS}
        return {key: value for key, value in own.items() if value != config.value(key)}

    def __str__(self) -> str:
        chunks, mode = self.layout.interleave, self.config.parallel.recompute
        extras = [f"interleave {chunks}"] * (chunks > 1) + [f"{mode} recompute"] * (mode != "none")
        return ", ".join([str(self.layout), *extras])


def predict(scenario: Scenario) -> Prediction:
    """For the config's own layout. Raises UserError if that is not valid."""
    config, layout = scenario.config, layout_of(scenario.config, scenario.model)
    stages = stages_of(scenario, layout)
    memory = predict_memory(scenario, layout, stages)
    passes = passes_of(scenario, layout, stages, memory.uses_graphs)
    update = update_seconds(scenario, layout, stages, passes)
    seconds = {part: config.updates_per_step * each for part, each in update.items()}
    if config.rollouts:
        seconds["gen"] = generation_seconds(scenario, layout, memory.slots)
    seconds |= extra_seconds(scenario, layout, stages, passes)
    fits, speed = (
        memory.total <= capacity_gb(scenario),
        scenario.tokens_per_step / sum(seconds.values()),
    )
    return Prediction(config, layout, memory, fits, seconds, speed)


def every_layout(scenario: Scenario) -> list[Prediction]:
    """The fastest of those that fit comes first; those that do not follow, the smallest first."""
    found = [predict(scenario.under(config)) for config in _valid_configs(scenario)]
    return sorted(found, key=lambda p: (not p.fits, p.step_s if p.fits else p.memory.total))


def _valid_configs(scenario: Scenario) -> Iterator[Config]:
    config, layers = scenario.config, scenario.model.num_hidden_layers
    world, samples = config.cluster.world_size, config.samples_per_update
    for tensor, pipeline in itertools.product(tensor_sizes(scenario.model), divisors(world)):
        data, rest = divmod(world, tensor * pipeline)
        if rest or pipeline > layers or samples % data:
            continue
        share, spare = divmod(layers, pipeline)
        # The last stage has the head, so it gets no spare layer.
        uneven = [share + (stage < spare) for stage in range(pipeline)] if spare else None
        chunk_counts = divisors(share) if pipeline > 1 and not spare else [1]
        for micro, chunks in itertools.product(divisors(samples // data), chunk_counts):
            if chunks > 1 and samples % (data * micro * pipeline):
                continue
            train = config.train.model_copy(update={"micro_batch_size": micro})
            sizes = {"tensor": tensor, "pipeline": pipeline, "interleave": chunks}
            for mode in RECOMPUTE:
                others = {"stage_layers": uneven, "recompute": mode, "recompute_layers": None}
                parallel = config.parallel.model_copy(update=sizes | others)
                yield config.model_copy(update={"train": train, "parallel": parallel})
