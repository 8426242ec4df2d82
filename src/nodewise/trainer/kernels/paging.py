"""Where the keys and values of a decoding step's rows lie, in a pool of pages.

A layer's pool is [pages, keys and values, KV heads, PAGE, dim]. A prompt's pages serve all its
answers, so an answer starts on a page of its own. Cells that nothing has written may hold anything.
"""

from typing import NamedTuple

from torch import Tensor

PAGE = 64
# So many answers read their prompt together.
TILE = 8


class Paging(NamedTuple):
    # [rows]. A row that only pads the step has 0.
    prompt_lengths: Tensor
    # [rows, pages].
    prompt_pages: Tensor
    answer_pages: Tensor
    # [tiles, TILE]: rows with one prompt, and then -1. Each row that has a prompt is in one tile.
    tiles: Tensor


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
