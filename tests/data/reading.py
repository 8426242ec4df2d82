"""What tokenised data says, as text."""

import itertools

from nodewise.data.indexed_dataset import IndexedReader

CHAT = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "First."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Second 二."},
]


def trained_text(folder, tokenizer, row=0):
    ids, mask = IndexedReader(folder / "tokens")[row], IndexedReader(folder / "mask")[row]
    stretches = itertools.groupby(zip(ids.tolist(), mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in pairs]) for on, pairs in stretches if on]


def whole_text(folder, tokenizer, row=0):
    return tokenizer.decode(IndexedReader(folder / "tokens")[row].tolist())
