"""The base model, kept as other values for the trained weights. Frozen ones are not kept twice."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from nodewise.trainer.model.interface import Model


class Reference:
    def __init__(self, model: Model, base: Path | None, offload: bool) -> None:
        """`base` is the checkpoint to read, if the model no longer has its weights."""
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._values = [weight.detach().clone() for weight in self._weights]
        if base:
            with self.in_place():
                model.load(base)
        if offload and model.device.type != "cpu":
            self._values = [
                torch.empty_like(value, device="cpu", pin_memory=True).copy_(value)
                for value in self._values
            ]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """The model is the reference within the block."""
        own = [weight.data for weight in self._weights]
        try:
            for weight, value in zip(self._weights, self._values, strict=True):
                weight.data = value.to(weight.device, non_blocking=True)
            yield
        finally:
            for weight, value in zip(self._weights, own, strict=True):
                weight.data = value
