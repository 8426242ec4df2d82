"""A rank's memory on the transformers backend, counted from what FSDP2 and the trainer keep.

None of it has been checked against a GPU.
"""

import math
from typing import NamedTuple

from nodewise.analysis.estimate import memory
from nodewise.analysis.estimate.memory import Memory, Parts, fullest
from nodewise.analysis.estimate.scenario import Scenario
from nodewise.analysis.estimate.stages import Stage
from nodewise.analysis.estimate.teacher import BLOCKS_AT_ONCE, teacher_states
from nodewise.models import costs, lora_costs
from nodewise.models.layout import Layout

# These mirror the trainer's `own_head` and `own_generator` modules.
_LOGITS_AT_ONCE, _PROMPT_TOKENS = 2**27, 2**15


class Units(NamedTuple):
    """The weights of FSDP2's units: the largest block, and the root, which is all but blocks."""

    block: float
    root: float
    trained_root: float
    trained_block: float

    @classmethod
    def of(cls, scenario: Scenario) -> "Units":
        model, root = scenario.model, costs.outer_weights(scenario.model)
        block = costs.largest_layer(model)
        if lora := scenario.lora:
            layers = [own.weights + own.whole for own in lora_costs.adapter_costs(model, lora)]
            tables = lora_costs.trained_weights(model, lora) - sum(layers)
            return cls(block, root, tables, max(layers))
        trained = 0 if scenario.config.train.last_layers else root - costs.unused_weights(model)
        return cls(block, root, trained, block)


def predict_sharded_memory(scenario: Scenario, layout: Layout, stage: Stage) -> Memory:
    at_rest = _state(scenario, layout, stage) | teacher_states(scenario, layout)[0]
    parts = fullest(*(at_rest | moment for moment in _moments(scenario, layout, stage)))
    slots, size = 0, 0.0
    if scenario.config.sampling and scenario.model.paths.decodes:
        # Gradients are freed after a step, so the cache finds no idle buffer, but their room.
        parts, slots, size = memory.with_cache(
            scenario, layout.of_copies, [stage], parts, at_rest, idle=0
        )
    elif scenario.config.sampling:
        slots = _own_batch(scenario, layout)
        size = slots * _own_cache_bytes(scenario)
        layer = stage.layer.kept + 4 * scenario.model.hidden_size
        prefill = slots * scenario.lengths.longest * layer * scenario.element
        parts = fullest(parts, at_rest | {"kv_cache": size, "working": prefill})
    return memory.in_gib(scenario, parts, False, slots, size)


def _state(scenario: Scenario, layout: Layout, stage: Stage) -> Parts:
    """During any pass. A trained weight's shard is in fp32, and is its own master."""
    element, units, trained = scenario.element, Units.of(scenario), stage.trained_weights
    gathered = stage.weights
    if scenario.frees_weights:
        gathered = min(gathered, units.root + BLOCKS_AT_ONCE * units.block)
    has_reference = scenario.extra_work.reference == "device"
    return {
        "weights": (4 * trained + element * (stage.weights - trained)) / layout.copies,
        "gathered_weights": element * gathered,
        "optimizer": 0 if scenario.offloaded_bytes else 8 * trained / layout.copies,
        "reference": element * trained / layout.copies if has_reference else 0,
    }


def _moments(scenario: Scenario, layout: Layout, stage: Stage) -> list[Parts]:
    """The start of a backward pass, and the ends of an earlier one and of an update's last."""
    element, units = scenario.element, Units.of(scenario)
    shards, accumulates = 4 * stage.trained_weights / layout.copies, layout.micro_batches > 1
    sums = shards if scenario.frees_weights else 4 * stage.trained_weights
    # A unit's gradient is copied into an fp32 buffer, which is then reduced.
    start = _passes(scenario, layout, stage) | {
        "gradients": sums * accumulates,
        "buffers": (element + 4) * units.trained_block,
    }
    last = max(units.trained_root, units.trained_block)
    # By then the blocks' weights are freed. The root has its gradient, or its sum, still whole.
    own = 4 if accumulates and not scenario.frees_weights else element
    added = 4 / layout.copies * (accumulates and scenario.frees_weights)
    end = {
        "gathered_weights": element * units.root,
        "gradients": shards,
        "buffers": (own + 4 + added) * last,
    }
    between = {"gradients": sums * accumulates, "buffers": element * last}
    return [start, between, end]


def _passes(scenario: Scenario, layout: Layout, stage: Stage) -> Parts:
    model, element = scenario.model, scenario.element
    tokens = memory.fullest_pack(scenario) / layout.context
    parts = memory.pass_memory(scenario, layout, stage, 0, tokens)
    if scenario.trains_head:
        # The head's gradient is summed in fp32, and rounded for autograd.
        parts["working"] += (4 + element) * model.vocab_size * model.hidden_size
    if not model.paths.has_plain_head:
        # A slice in fp32, with its softmax and its gradient.
        logits = tokens * scenario.packed.targets / scenario.packed.mean * model.vocab_size
        parts["working"] += 12 * min(_LOGITS_AT_ONCE, logits)
    if model.paths.keeps_scores:
        heads = stage.layer.query_width / model.head_dim
        layers = stage.trained_layers - stage.recomputed_layers + bool(stage.recomputed_layers)
        parts["activations"] += layers * (4 + element) * heads * tokens * scenario.samples.longest
    return parts


def _own_batch(scenario: Scenario, layout: Layout) -> int:
    """transformers' `generate` takes so many answers, whatever room there is."""
    config = scenario.config
    assert config.sampling
    return min(
        config.sampling.rollout_batch_size,
        math.ceil(config.samples_per_update * config.updates_per_step / layout.copies),
        max(1, _PROMPT_TOKENS // scenario.lengths.longest),
        # Only the answers to one prompt are sure to begin at one length.
        _PROMPT_TOKENS if scenario.model.paths.pads_prompts else config.sampling.group_size,
    )


def _own_cache_bytes(scenario: Scenario) -> float:
    return own_cache_bytes(scenario, scenario.lengths.longest + scenario.answers[1])


def own_cache_bytes(scenario: Scenario, tokens: float) -> float:
    """Of one sequence in transformers' cache, which keeps only a window. A state is in fp32."""
    if not (outline := scenario.model.outline):
        return scenario.element * tokens * costs.summed_costs(scenario.model).kv_width
    return sum(
        scenario.element * layer.kv_width * min(tokens, layer.window or tokens) + 4 * layer.state
        for layer in outline.layers
    )
