"""The arithmetic that a step needs, for MFU."""

from collections.abc import Sequence

from nodewise.core.specs.architecture import Architecture


def step_flops(
    model: Architecture, lengths: Sequence[int], targets: int, trained_layers: int | None = None
) -> int:
    """Useful work only: no padding, no recompute, half of the causal square, logits for targets."""
    layer_forward, head_forward = _forward(model, lengths, targets)
    if trained_layers is None:
        return 3 * (model.num_hidden_layers * layer_forward + head_forward)
    return (model.num_hidden_layers + 2 * trained_layers) * layer_forward + 2 * head_forward


def forward_flops(model: Architecture, lengths: Sequence[int], targets: int) -> int:
    layer, head = _forward(model, lengths, targets)
    return model.num_hidden_layers * layer + head


def _forward(model: Architecture, lengths: Sequence[int], targets: int) -> tuple[int, int]:
    """Of one layer, and of the head."""
    scores = model.num_attention_heads * model.head_dim * sum(n * n for n in lengths)
    layer = 2 * (model.layer_weights * sum(lengths) + scores)
    return layer, 2 * model.vocab_size * model.hidden_size * targets
