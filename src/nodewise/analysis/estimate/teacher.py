"""What a teacher adds to a rank's memory and to a step's time. None of it has been measured."""

from dataclasses import replace

from nodewise.analysis.estimate import timing
from nodewise.analysis.estimate.rates import Rates
from nodewise.analysis.estimate.scenario import Scenario
from nodewise.analysis.estimate.stages import Stage, distinct, stages_of
from nodewise.core.specs.architecture import Architecture
from nodewise.models import costs
from nodewise.models.layout import Layout
from nodewise.models.teacher import frees_weights, longest_read, teacher_layout

# These mirror the trainer's `distill` package: a slice of the logits, the bytes that are held and
# moved for each of them, and the hidden states that stay on the device.
_LOGITS_AT_ONCE, _HELD, _MOVED = 2**26, 24, 120
_KEPT_BYTES = 2**30
# With freed weights: the block that runs, the next one, and the buffer in which that arrives.
BLOCKS_AT_ONCE = 3


def as_run_beside(scenario: Scenario) -> Scenario:
    """With the teacher as its model, on the backend that the student's gives it, and not in FP8."""
    teacher, named = scenario.teacher, scenario.config.method.teacher(scenario.config)
    assert teacher
    longest = longest_read(scenario.config)
    has_window = longest > (teacher.sliding_window or longest)
    is_own_code = scenario.on_transformers or teacher.is_outline or has_window
    is_own_code |= named is not None and named.backend == "transformers"
    backend = "transformers" if is_own_code else "megatron"
    # Caches tell the very same object quickly.
    if teacher.backend != backend:
        teacher = teacher.model_copy(update={"backend": backend})
    own = scenario.with_train(precision="bf16") if scenario.is_fp8 else scenario
    return replace(own, model=teacher, teacher=None)


def _spread(scenario: Scenario, layout: Layout) -> tuple[Scenario, Layout, tuple[Stage, ...]]:
    """Raises UserError if the teacher cannot take this layout."""
    own = as_run_beside(scenario)
    layout = teacher_layout(layout, own.model)
    return own, layout, stages_of(own, layout)


def teacher_states(scenario: Scenario, layout: Layout) -> list[dict[str, float]]:
    """By stage: the bytes of its weights on a rank, and of the hidden states that it leaves."""
    if not scenario.teacher:
        return [{}] * layout.pipeline
    own, _, stages = _spread(scenario, layout)
    each = {key: _held(scenario, layout, own.model, s) for key, s in distinct(stages).items()}
    return [{"teacher": each[id(stage)]} for stage in stages]


def _held(scenario: Scenario, layout: Layout, model: Architecture, stage: Stage) -> float:
    weights = stage.weights
    if model.backend == "transformers":
        at_once = costs.outer_weights(model) + BLOCKS_AT_ONCE * costs.largest_layer(model)
        gathered = min(weights, at_once) if frees_weights(scenario.config) else weights
        weights = weights / layout.copies + gathered
    elif stage.has_head and layout.tensor > 1 and model.vocab_size != scenario.model.vocab_size:
        # Its head is split once more, as the student's is.
        weights += model.vocab_size * model.hidden_size / layout.tensor
    targets = layout.micro_batches * layout.micro_batch_size * scenario.samples.targets
    targets /= layout.context
    states = min(_KEPT_BYTES, scenario.element * targets * model.hidden_size) * stage.has_head
    return scenario.element * weights + states


def divergence_bytes(logits: float) -> float:
    """The most that the loss holds, for a pack with so many logits on a rank."""
    return _HELD * logits / max(1, -(-logits // _LOGITS_AT_ONCE))


def teacher_seconds(scenario: Scenario, layout: Layout) -> dict[str, float]:
    """Its passes, and the work on both models' logits."""
    if not scenario.teacher:
        return {}
    own, layout, stages = _spread(scenario, layout)
    count, passes = layout.micro_batches, timing.passes_of(own, layout, stages, graphs=False)
    forward = [each.without_backward for each in passes]
    seconds = (count - 1) * max(forward) + sum(forward)
    if own.on_transformers and frees_weights(scenario.config):
        size = scenario.element * stages[0].weights
        gather = timing.all_reduce(size, layout.copies, scenario.link(layout.of_copies, "data")) / 2
        seconds = max(seconds, count * gather) + count * 2 * size / Rates.of(scenario).memory
    targets = count * layout.micro_batch_size * scenario.samples.targets / layout.context
    logits = targets * scenario.model.vocab_size / layout.tensor
    return {"teacher": seconds, "divergence": _MOVED * logits / Rates.of(scenario).memory}
