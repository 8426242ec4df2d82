"""Sequence packing: a micro-batch's samples, joined end to end and dealt out by their tokens."""

import dataclasses
import heapq
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from nodewise.data.images.processor import Processed
from nodewise.data.images.sample_images import Images
from nodewise.data.samples import IGNORE, Sample


class Sharing(NamedTuple):
    """Some sequences of a pack are branches: they follow a prefix, and see all of it."""

    # For each sequence, the number of its prefix if it is a branch.
    prefixes: tuple[int | None, ...]
    # [2, spans + 1]: the edges of spans of queries, and of the keys that each span sees besides its
    # own. Either kind covers the pack, so the spans that stand for no branches have an empty side.
    spans: Tensor
    # The longest spans.
    most_queries: int
    most_keys: int


class PackedImages(NamedTuple):
    """Those of one sequence of a pack."""

    sequence: int
    images: Images
    # The sequence's tokens, on the host.
    ids: Tensor
    # The processor began as the pack was made. Its result stays on the host until the pass.
    processed: Future[Processed]


class Stretch(NamedTuple):
    """Under context parallel: where a rank's part of a pack lies in the whole."""

    group: dist.ProcessGroup
    # Its own, among so many.
    targets: slice
    all_targets: int


class Routes(NamedTuple):
    """The experts of a pack's tokens, which a pass writes down, is compared with, or takes."""

    # [tokens, layers, top_k] in int16: each expert's number plus 1, or 0 where none is known.
    table: Tensor
    use: Literal["record", "compare", "replay"]


@dataclass(frozen=True)
class Pack:
    """Sequences that do not see each other. Padding forms one more, which has no targets."""

    lengths: tuple[int, ...]
    input_ids: Tensor
    position_ids: Tensor
    # Where each sequence starts, and where the last ends.
    cu_seqlens: Tensor
    # The tokens that have a target, and those targets.
    target_indices: Tensor
    targets: Tensor
    sharing: Sharing | None = None
    images: tuple[PackedImages, ...] = ()
    # In decoding: what each token's prompt adds to its rotary position; see `Model.position_shift`.
    position_shifts: Tensor | None = None
    # Then it holds only some of the tokens that `lengths`, `cu_seqlens` and `sharing` describe.
    stretch: Stretch | None = None
    # Of a pack that has gone to a device, so that `cut` need not wait for that.
    host_target_indices: Tensor | None = None
    # Given to a pack that is on its device already.
    routes: Routes | None = None

    def __len__(self) -> int:
        return len(self.input_ids)

    @cached_property
    def max_seqlen(self) -> int:
        return max(self.lengths)

    @property
    def is_even(self) -> bool:
        return not self.sharing and len(self.lengths) * self.max_seqlen == sum(self.lengths)

    @property
    def is_decoding(self) -> bool:
        """Then each token continues a sequence in the cache, and there are no edges."""
        return not len(self.cu_seqlens)

    def at_targets(self, hidden: Tensor) -> Tensor:
        whole = len(self.targets) == len(self)
        return hidden if whole else hidden.index_select(0, self.target_indices)

    def cut(self, number: int, parts: int) -> tuple["Pack", slice]:
        """One of so many equal stretches of its tokens, and which of the targets that has."""
        size, rest = divmod(len(self), parts)
        assert not (rest or self.images), "only a padded pack of text can be cut"
        tokens, known = slice(number * size, (number + 1) * size), self.host_target_indices
        indices = (self.target_indices if known is None else known).numpy()
        targets = slice(*np.searchsorted(indices, (tokens.start, tokens.stop)).tolist())
        own = dataclasses.replace(
            self,
            input_ids=self.input_ids[tokens],
            position_ids=self.position_ids[tokens],
            target_indices=self.target_indices[targets] - tokens.start,
            targets=self.targets[targets],
            host_target_indices=None,
            routes=self.routes and self.routes._replace(table=self.routes.table[tokens]),
        )
        return own, targets

    def to(self, device: torch.device) -> "Pack":
        """Copy without making the host wait for the device."""
        if device.type == "cpu":
            return self
        own = (
            self.input_ids,
            self.position_ids,
            self.cu_seqlens,
            self.target_indices,
            self.targets,
        )
        ids, positions, edges, indices, targets = (sent(x, device) for x in own)
        sharing = self.sharing and self.sharing._replace(spans=sent(self.sharing.spans, device))
        moved = Pack(self.lengths, ids, positions, edges, indices, targets, sharing, self.images)
        return dataclasses.replace(moved, host_target_indices=self.target_indices)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def bound(size: int, least: int, factor: int = 2) -> int:
    """`least` times the lowest power of `factor` that holds the size. Many sizes share one."""
    return least if size <= least else bound(size, least * factor, factor)


def pack(samples: Sequence[Sample], size: int) -> Pack:
    """Join the samples, and pad them to `size` tokens in all."""
    if spare := size - sum(len(sample.inputs) for sample in samples):
        samples = [*samples, padded(None, spare)]
    lengths = tuple(len(sample.inputs) for sample in samples)
    targets = np.concatenate([sample.targets for sample in samples])
    indices = np.flatnonzero(targets != IGNORE)
    return Pack(
        lengths=lengths,
        input_ids=torch.from_numpy(np.concatenate([sample.inputs for sample in samples])),
        position_ids=torch.from_numpy(np.concatenate([np.arange(length) for length in lengths])),
        cu_seqlens=torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)),
        target_indices=torch.from_numpy(indices),
        targets=torch.from_numpy(targets[indices]),
        images=tuple(
            PackedImages(number, own.images, torch.from_numpy(own.inputs), own.images.begin())
            for number, own in enumerate(samples)
            if own.images
        ),
    )


def pack_families(families: Sequence[tuple[int, Sequence[Sample]]], size: int) -> Pack:
    """Each family's samples begin with the same so many tokens, which have no targets.

    Their images are the same, and lie within those. The pack holds them once. Its targets are in
    the order of the samples.
    """
    parts: list[Sample] = []
    prefixes: list[int | None] = []
    for length, samples in families:
        prefix = None
        if length and len(samples) > 1:
            prefix = len(parts)
            inputs, targets, images = samples[0]
            assert all(s.images == images for s in samples) and (not images or images.end <= length)
            parts.append(Sample(inputs[:length], targets[:length], images))
            prefixes.append(None)
            samples = [Sample(s.inputs[length:], s.targets[length:]) for s in samples]
        parts += samples
        prefixes += [prefix] * len(samples)
    joined = pack(parts, size)
    if all(prefix is None for prefix in prefixes):
        return joined
    prefixes += [None] * (len(joined.lengths) - len(parts))
    edges, spans = joined.cu_seqlens.tolist(), [(0, 0)]
    for prefix, run in itertools.groupby(range(len(prefixes)), prefixes.__getitem__):
        if prefix is not None:
            first, start, stop = edges[prefix], edges[prefix + 1], edges[max(run) + 1]
            joined.position_ids[start:stop] += start - first
            spans += [(spans[-1][0], first), (start, first), (stop, start)]
    spans += [(spans[-1][0], size), (size, size)]
    table = torch.tensor(spans, dtype=torch.int32).t().contiguous()
    sharing = Sharing(tuple(prefixes), table, *table.diff().amax(dim=1).tolist())
    return dataclasses.replace(joined, sharing=sharing)


def pack_prompts(prompts: Sequence[Sequence[int]], multiple: int) -> Pack:
    samples = [without_targets(np.array(ids, dtype=np.int64)) for ids in prompts]
    return pack(samples, round_up(sum(map(len, prompts)), multiple))


def decoding_pack(ids: Tensor, positions: Tensor, shifts: Tensor | None = None) -> Pack:
    """Each token continues a sequence in the cache."""
    unused = positions[:0]
    return Pack((1,) * len(ids), ids, positions, unused, unused, unused, position_shifts=shifts)


def without_targets(ids: NDArray[np.int64], images: Images | None = None) -> Sample:
    return Sample(ids, np.full(len(ids), IGNORE), images)


def padded(sample: Sample | None, length: int) -> Sample:
    inputs, targets = np.zeros(length, dtype=np.int64), np.full(length, IGNORE)
    if sample is not None:
        inputs[: len(sample.inputs)], targets[: len(sample.targets)] = sample[:2]
    return Sample(inputs, targets, sample and sample.images)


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
