"""A prediction for one layout, and for every valid one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nodewise.analysis.estimate.generation import generation_seconds
from nodewise.analysis.estimate.memory import Memory, capacity_gb, predict_memory
from nodewise.analysis.estimate.scenario import Scenario
from nodewise.analysis.estimate.stages import stages_of
from nodewise.analysis.estimate.timing import extra_seconds, passes_of, update_seconds
from nodewise.core.config.schema import Config
from nodewise.models.layout import MODEL_PARALLEL, Layout
from nodewise.models.valid_layouts import layout_of, valid_layouts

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
    config = scenario.config
    for layout in valid_layouts(
        scenario.model, config.cluster.world_size, config.samples_per_update
    ):
        train = config.train.model_copy(update={"micro_batch_size": layout.micro_batch_size})
        sizes = {name: getattr(layout, name) for name in (*MODEL_PARALLEL, "interleave")}
        uneven = list(layout.chunk_layers) if len(set(layout.chunk_layers)) > 1 else None
        for mode in RECOMPUTE:
            others = {"stage_layers": uneven, "recompute": mode, "recompute_layers": None}
            parallel = config.parallel.model_copy(update=sizes | others)
            yield config.model_copy(update={"train": train, "parallel": parallel})
