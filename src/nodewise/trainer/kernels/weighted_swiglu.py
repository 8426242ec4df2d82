"""An expert's SwiGLU times the router's weight, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nodewise.trainer.kernels.swiglu import gated


@triton.jit
def _forward(
    both: tl.tensor, weights: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside, at = column < WIDTH, 2 * row * WIDTH + column
        tl.store(out + row * WIDTH + column, gated(both + at, inside, WIDTH) * weight, inside)


@triton.jit
def _backward(
    both: tl.tensor, weights: tl.tensor, d_out: tl.tensor, d_both: tl.tensor, d_weights: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    d_weight = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside, at = column < WIDTH, 2 * row * WIDTH + column
        gate = tl.load(both + at, inside, 0.0).to(tl.float32)
        up = tl.load(both + at + WIDTH, inside, 0.0).to(tl.float32)
        above = tl.load(d_out + row * WIDTH + column, inside, 0.0).to(tl.float32)
        opening = tl.sigmoid(gate)
        d_weight += above * gate * opening * up
        scaled = above * weight * opening
        tl.store(d_both + at, scaled * up * (1 + gate * (1 - opening)), inside)
        tl.store(d_both + at + WIDTH, scaled * gate, inside)
    tl.store(d_weights + row, tl.sum(d_weight))


def _shape(width: int) -> dict[str, int]:
    return {"WIDTH": width, "BLOCK": min(1024, 1 << (width - 1).bit_length())}


class _WeightedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor) -> Tensor:
        both, weights = both.contiguous(), weights.contiguous()
        out = both.new_empty((len(both), both.shape[1] // 2))
        if len(out):
            _forward[(len(out),)](both, weights, out, **_shape(out.shape[1]))
        ctx.save_for_backward(both, weights)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (both, weights), d_out = ctx.saved_tensors, gradients[0].contiguous()
        found = torch.empty_like(both), torch.empty_like(weights)
        if len(d_out):
            _backward[(len(d_out),)](both, weights, d_out, *found, **_shape(d_out.shape[1]))
        return found


def weighted_swiglu(gate_and_up: Tensor, weights: Tensor) -> Tensor:
    return _WeightedSwiGLU.apply(gate_and_up, weights)
