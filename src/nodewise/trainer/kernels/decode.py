"""What decoding needs: one token's attention on a KV cache, and sums over blocks of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# With fewer programs than this, each sequence is split among several.
_PROGRAMS, _MAX_SPLITS = 256, 16


@triton.jit(do_not_specialize=["capacity"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, out: tl.tensor, totals: tl.tensor, capacity: tl.tensor,
    SCALE: tl.constexpr, GROUPS: tl.constexpr, QUERIES: tl.constexpr, DIM: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one KV group of one sequence, and every so-manyth block of its past."""
    pair, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    head, column = tl.arange(0, HEADS), tl.arange(0, WIDTH)[None, :]
    real, inside = column < DIM, (head[:, None] < QUERIES) & (column < DIM)
    position = tl.load(positions + pair // GROUPS).to(tl.int32)
    own = (tl.load(slots + pair // GROUPS) * GROUPS + pair % GROUPS) * capacity * DIM + column
    queries = tl.load(q + (pair * QUERIES + head[:, None]) * DIM + column, inside, 0.0)
    key = tl.load(k + pair * DIM + column, real, 0.0)
    value = tl.load(v + pair * DIM + column, real, 0.0)

    # The first part stores the new token, and starts from it.
    first = part == 0
    tl.store(keys + own + position * DIM, key, real & first)
    tl.store(values + own + position * DIM, value, real & first)
    peak = tl.where(first, tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * SCALE, -1e30)
    mass = tl.zeros([HEADS], tl.float32) + first.to(tl.float32)
    mixed = mass[:, None] * value.to(tl.float32)
    start = part * BLOCK
    while start < position:
        place = start + tl.arange(0, BLOCK)
        at, there = own + place[:, None] * DIM, (place[:, None] < position) & real
        matched, taken = tl.load(keys + at, there, 0.0), tl.load(values + at, there, 0.0)
        scores = tl.dot(queries, tl.trans(matched), input_precision="ieee") * SCALE
        scores = tl.where(place[None, :] < position, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, shares = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        mixed *= shrink[:, None]
        mixed = tl.dot(shares.to(taken.dtype), taken, mixed, input_precision="ieee")
        peak, mass = higher, mass * shrink + tl.sum(shares, 1)
        start += parts * BLOCK

    mass, row = tl.maximum(mass, 1e-30), (pair * QUERIES + head) * parts + part
    tl.store(out + row[:, None] * DIM + column, mixed / mass[:, None], inside)
    if SPLIT:
        tl.store(totals + row, peak + tl.log(mass), head < QUERIES)


@triton.jit(do_not_specialize=["parts"])
def _join(
    partial: tl.tensor, totals: tl.tensor, out: tl.tensor, parts: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    part, column = tl.arange(0, MOST), tl.arange(0, WIDTH)
    row = tl.program_id(0) * parts + part
    total = tl.load(totals + row, part < parts, -1e30)
    shares = tl.exp(total - tl.max(total))
    there = (part[:, None] < parts) & (column[None, :] < DIM)
    mixed = tl.load(partial + row[:, None] * DIM + column[None, :], there, 0.0) * shares[:, None]
    tl.store(out + tl.program_id(0) * DIM + column, tl.sum(mixed, 0) / tl.sum(shares), column < DIM)


def attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor
) -> Tensor:
    (rows, heads, dim), (_, groups, capacity, _) = q.shape, keys.shape
    tile = [max(16, 1 << (size - 1).bit_length()) for size in (heads // groups, dim)]
    block = 128 // q.element_size()
    parts = max(1, min(_MAX_SPLITS, _PROGRAMS // (rows * groups), capacity // block))
    partial = totals = out = q.new_empty(q.shape)
    if parts > 1:
        partial = q.new_empty((rows, heads, parts, dim), dtype=torch.float32)
        totals = partial.new_empty((rows, heads, parts))
    _attend[(rows * groups, parts)](
        *(x.contiguous() for x in (q, k, v)),
        *(keys, values, slots, positions, partial, totals, capacity),
        *(dim**-0.5, groups, heads // groups, dim, *tile, block, parts > 1),
    )
    if parts > 1:
        _join[(rows * heads,)](partial, totals, out, parts, dim, tile[1], _MAX_SPLITS)
    return out


@triton.jit
def _block_sums(
    logits: tl.tensor, totals: tl.tensor, means: tl.tensor, scale: tl.tensor,
    COLUMNS: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    number, blocks = tl.program_id(0), (COLUMNS + BLOCK - 1) // BLOCK
    column = number % blocks * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + (number // blocks).to(tl.int64) * STRIDE + column, column < COLUMNS, 0.0)
    x = tl.where(column < COLUMNS, x.to(tl.float32) * scale, -1e30)
    peak = tl.max(x)
    shares = tl.exp(x - peak)
    mass = tl.sum(shares)
    tl.store(totals + number, peak + tl.log(mass))
    tl.store(means + number, tl.sum(shares * x) / mass)


def block_sums(logits: Tensor, scale: float, block: int) -> tuple[Tensor, Tensor]:
    rows, columns = logits.shape
    totals, means = logits.new_empty((2, rows, -(-columns // block)), dtype=torch.float32)
    _block_sums[(totals.numel(),)](
        logits, totals, means, scale, columns, logits.stride(0), block, num_warps=1
    )
    return totals, means
