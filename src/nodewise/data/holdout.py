"""Splits validation rows off the training files.

Rows are chosen by a hash of their prompt. So the split depends on neither the seed nor the order
of the rows, and a repeated prompt never lands on both sides.
"""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from nodewise.data.rows import Row, Text, Tokens
from nodewise.errors import UserError

MAX_HELD_OUT = 1000


def held_out_of(rows: Iterable[Row], share: float) -> Callable[[Row], bool]:
    """Reads all the rows, to tell of each whether it is held out."""
    distinct = np.unique(np.fromiter(map(_prompt_hash, rows), dtype=np.uint64))
    if len(distinct) < 2:
        raise UserError(
            "data.train is too small to hold out validation data from it. Set data.valid."
        )
    count = min(max(1, round(share * len(distinct))), MAX_HELD_OUT, len(distinct) - 1)
    limit = int(distinct[count])
    return lambda row: _prompt_hash(row) < limit


def _prompt_hash(row: Row) -> int:
    if isinstance(row, Tokens):
        prompt = row.ids.astype("<i4").tobytes()
    elif isinstance(row, Text):
        prompt = row.text.encode()
    else:
        prompt = "\0".join(m["content"] for m in row.messages if m["role"] != "assistant").encode()
    return int.from_bytes(hashlib.blake2b(prompt, digest_size=8).digest())
