"""Splits validation rows off the training files.

Rows are chosen by a hash of their prompt. So the split depends on neither the seed nor the order
of the rows, and a repeated prompt never lands on both sides.
"""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np

from nodewise.data.formats import Row, Text
from nodewise.errors import UserError

MAX_HELD_OUT = 1000


def split_rows(read: Callable[[], Iterator[Row]], share: float, held_out: bool) -> Iterator[Row]:
    """One side of the split. `read` is called twice."""
    distinct = np.unique(np.fromiter(map(_prompt_hash, read()), dtype=np.uint64))
    if len(distinct) < 2:
        raise UserError(
            "data.train is too small to hold out validation data from it. Set data.valid."
        )
    count = min(max(1, round(share * len(distinct))), MAX_HELD_OUT, len(distinct) - 1)
    limit = int(distinct[count])
    return (row for row in read() if (_prompt_hash(row) < limit) == held_out)


def _prompt_hash(row: Row) -> int:
    if isinstance(row, Text):
        prompt = row.text
    else:
        prompt = "\0".join(m["content"] for m in row.messages if m["role"] != "assistant")
    return int.from_bytes(hashlib.blake2b(prompt.encode(), digest_size=8).digest())
