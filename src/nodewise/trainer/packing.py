"""Micro-batches: sequences joined end to end, and shared out evenly by their tokens."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from nodewise.data.samples import IGNORE, Sample


class Cache(Protocol):
    """Stands in for attention while generating."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pack: "Pack") -> Tensor: ...


@dataclass
class Pack:
    """Sequences that do not see each other. Padding forms one more, which has no targets."""

    lengths: tuple[int, ...]
    ids: Tensor
    positions: Tensor
    # Where each sequence starts, and where the last ends.
    boundaries: Tensor
    # The places that have a target, and those targets.
    target_places: Tensor
    targets: Tensor
    cache: Cache | None = None
    # The cosine and sine of each token's rotary angles, which the model fills in.
    rotation: tuple[Tensor, Tensor] | None = None
    # Runs all layers at once, in place of their own code.
    replay: "Callable[[Tensor, Pack], Tensor] | None" = None

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def is_even(self) -> bool:
        return len(self.lengths) * self.longest == len(self)

    def __len__(self) -> int:
        return len(self.ids)

    def at_targets(self, hidden: Tensor) -> Tensor:
        whole = len(self.targets) == len(self)
        return hidden if whole else hidden.index_select(0, self.target_places)

    def to(self, device: torch.device) -> "Pack":
        """Copy without making the host wait for the device."""
        tensors = (self.ids, self.positions, self.boundaries, self.target_places, self.targets)
        if device.type == "cpu":
            return self
        ids, positions, boundaries, places, targets = (
            tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors
        )
        return Pack(self.lengths, ids, positions, boundaries, places, targets, self.cache)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def pack(samples: Sequence[Sample], size: int) -> Pack:
    """Join the samples, and pad them to `size` tokens in all."""
    if spare := size - sum(len(sample.inputs) for sample in samples):
        samples = [*samples, padded(None, spare)]
    lengths = tuple(len(sample.inputs) for sample in samples)
    targets = np.concatenate([sample.targets for sample in samples])
    places = np.flatnonzero(targets != IGNORE)
    return Pack(
        lengths=lengths,
        ids=torch.from_numpy(np.concatenate([sample.inputs for sample in samples])),
        positions=torch.from_numpy(np.concatenate([np.arange(length) for length in lengths])),
        boundaries=torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)),
        target_places=torch.from_numpy(places),
        targets=torch.from_numpy(targets[places]),
    )


def pack_prompts(prompts: Sequence[Sequence[int]], multiple: int) -> Pack:
    samples = [Sample(np.array(ids, dtype=np.int64), np.full(len(ids), IGNORE)) for ids in prompts]
    return pack(samples, round_up(sum(map(len, prompts)), multiple))


def padded(sample: Sample | None, length: int) -> Sample:
    inputs, targets = np.zeros(length, dtype=np.int64), np.full(length, IGNORE)
    if sample is not None:
        inputs[: len(sample.inputs)], targets[: len(sample.targets)] = sample
    return Sample(inputs, targets)


def balance(tokens: Sequence[int], shares: int) -> list[list[int]]:
    """Deal indices into shares of equal count: the longest first, each to the lightest share."""
    dealt: list[list[int]] = [[] for _ in range(shares)]
    open_shares = [(0, share) for share in range(shares)]
    for index in sorted(range(len(tokens)), key=lambda i: -tokens[i]):
        load, share = heapq.heappop(open_shares)
        dealt[share].append(index)
        if len(dealt[share]) * shares < len(tokens):
            heapq.heappush(open_shares, (load + tokens[index], share))
    return dealt
