"""Lays the sequences of a prefill out in one pack, and says where the cache is to keep them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nodewise.trainer.packing import Pack, pack_families, round_up, without_targets
from nodewise.trainer.rollout.page_table import PageTable
from nodewise.trainer.rollout.scheduler import Start


class PrefillPack(NamedTuple):
    pack: Pack
    # The index of each sequence's last token.
    ends: list[int]
    # [3, tokens that the cache lacks]: the index in the pack, the page, and the place on that.
    cells: NDArray[np.int64]


def lay_out(starts: Sequence[Start], table: PageTable, multiple: int) -> PrefillPack:
    """Neighbours that resume from one prompt share it, unless the pack has images."""
    families, ends, cells, size = [], [], [], 0
    may_share = not any(start.images for start in starts)
    for (prompt, resumes), run in itertools.groupby(starts, lambda s: (s.prompt, bool(s.so_far))):
        own = list(run)
        # A prefix lies in the pack once, and each sequence's own tokens after it.
        prefix = len(prompt) if resumes and len(own) > 1 and may_share else 0
        first, size, samples = size, size + prefix, []
        for start in own:
            text = start.tokens
            positions = np.arange(0 if start.stores_prompt else len(prompt), len(text))
            indices = positions + np.where(positions < prefix, first, size - prefix)
            cells.append(np.stack((indices, *table.cells(next(iter(start.members)), positions))))
            samples.append(without_targets(text, start.images))
            size += len(text) - prefix
            ends.append(size - 1)
        families.append((prefix, samples))
    pack = pack_families(families, round_up(size, multiple))
    return PrefillPack(pack, ends, np.concatenate(cells, axis=1))
