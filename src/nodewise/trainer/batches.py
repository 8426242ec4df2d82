"""Turns the samples of a step into one data parallel rank's micro-batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from nodewise.data.samples import IGNORE, Sample
from nodewise.models.layout import Layout
from nodewise.trainer.packing import Pack, balance, pack, padded


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]
    # Which of the samples each pack holds, in order.
    members: list[list[int]]
    # Over all ranks, padding not counted.
    lengths: list[int]
    targets: int


def make_batch(
    samples: Sequence[Sample],
    layout: Layout,
    data_rank: int,
    size: Callable[[int], int],
    packing: bool = True,
) -> Batch:
    """`size` gives the length to which a pack of so many tokens is padded."""
    lengths = [len(sample.inputs) for sample in samples]
    mine = balance(lengths, layout.data)[data_rank]
    shares = balance([lengths[index] for index in mine], layout.micro_batches_for(len(samples)))
    members = [[mine[place] for place in share] for share in shares]
    groups = [[samples[index] for index in own] for own in members]
    if not packing:
        widths = [size(max(len(s.inputs) for s in group)) for group in groups]
        groups = [[padded(s, n) for s in group] for group, n in zip(groups, widths, strict=True)]
    sizes = [size(sum(len(s.inputs) for s in group)) for group in groups]
    if layout.pipeline > 1:
        # One shape for the step spares the stages telling each other shapes, which stalls hosts.
        sizes = [max(sizes)] * len(sizes)
    return Batch(
        packs=[pack(group, tokens) for group, tokens in zip(groups, sizes, strict=True)],
        members=members,
        lengths=lengths,
        targets=sum(int((sample.targets != IGNORE).sum()) for sample in samples),
    )


def prefetched(make: Callable[[int], Batch], steps: Iterable[int]) -> Iterator[Batch]:
    """Each step's batch, made while the step before it runs."""
    with ThreadPoolExecutor(1, "prefetch") as worker:
        ahead = None
        for step in steps:
            ready, ahead = ahead, worker.submit(make, step)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()
