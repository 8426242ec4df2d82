"""Writes keys and values into a pool of the paged KV cache, rounding them if that is FP8."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nodewise.trainer.kernels.paging import FP8_MAX, PAGE, is_fp8

_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def store_cells(
    x: tl.tensor, pool: tl.tensor, scales: tl.tensor, parts: tl.tensor, place: tl.tensor,
    used: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, FP8: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is [heads, WIDTH]. `parts`, [heads, 1], numbers each head's part of a page."""
    column = tl.arange(0, WIDTH)[None, :]
    if FP8:
        wide = x.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True), 1e-20) * (1 / _FP8_MAX)
        # Not every GPU can convert to E4M3. With fp32's exponent lowered, the bits are the same.
        small = tl.div_rn(tl.abs(wide), scale) * 2.0**-120
        bits = small.to(tl.int32, bitcast=True)
        bits = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | wide.to(
            tl.int32, bitcast=True
        ) >> 24 & 128
        start = parts * (PAGE * (DIM + 4))
        within = column * PAGE + place if VALUES else place * DIM + column
        tl.store(pool + start + within, bits.to(tl.uint8), used & (column < DIM))
        tl.store(scales + (start + PAGE * DIM) // 4 + place, scale, used)
    else:
        tl.store(pool + (parts * PAGE + place) * DIM + column, x, used & (column < DIM))


@triton.jit(do_not_specialize=["count"])
def _store(
    k: tl.tensor, v: tl.tensor, pool: tl.tensor, scales: tl.tensor, cells: tl.tensor,
    count: tl.tensor, GROUPS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, FP8: tl.constexpr,
) -> None:  # fmt: skip
    cell = cells + tl.program_id(0)
    index, page, place = tl.load(cell), tl.load(cell + count), tl.load(cell + 2 * count)
    head, column = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    at, used = (index * GROUPS + head) * DIM + column, head < GROUPS
    for half in tl.static_range(2):
        x = tl.load((v if half else k) + at, used & (column < DIM), 0.0)
        parts = (2 * page + half) * GROUPS + head
        store_cells(x, pool, scales, parts, place, used, DIM, WIDTH, PAGE, FP8, half)


def scales_of(pool: Tensor) -> Any:
    """The same memory, for a kernel to address the scales in."""
    return pool.view(torch.float32) if is_fp8(pool) else pool


def store_in_cache(k: Tensor, v: Tensor, pool: Tensor, cells: Tensor) -> None:
    (_, groups, dim), count = k.shape, cells.shape[1]
    heads, width = map(triton.next_power_of_2, (groups, dim))
    _store[(count,)](
        *(k.contiguous(), v.contiguous(), pool, scales_of(pool), cells.contiguous(), count),
        *(groups, heads, dim, width, PAGE, is_fp8(pool)),
        num_warps=2,
    )
