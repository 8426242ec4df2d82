"""Selective activation checkpointing: a tensor is freed, and remade for the backward pass."""

from collections.abc import Callable

from torch import Tensor


def free_until_backward(x: Tensor, remake: Callable[[], Tensor], out: Tensor) -> None:
    """`out` was computed from `x`, which nothing else may still need in the forward pass."""
    if not out.requires_grad:
        return
    pending, size = [(x.data, remake)], x.untyped_storage().nbytes()
    x.untyped_storage().resize_(0)

    def restore(_: Tensor) -> None:
        freed, make = pending.pop()
        freed.untyped_storage().resize_(size)
        freed.copy_(make())

    out.register_hook(restore)
