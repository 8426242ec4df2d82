"""Every kernel in plain torch. CPUs run these, and the fused kernels are tested against them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    total = x + update
    return total, rms_norm(total, weight, eps)


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def split_and_rotate(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """From [tokens, KV groups, queries + 2, dim] to queries, keys and values, [tokens, heads, dim].

    Queries and keys are normed if they have a scale, and rotated by [tokens, dim / 2] angles.
    """

    def rotate(x: Tensor, scale: Tensor | None) -> Tensor:
        wide = x.float() if scale is None else rms_norm(x.float(), scale, eps)
        a, b = wide.chunk(2, dim=-1)
        c, s = cos[:, None], sin[:, None]
        return torch.cat((a * c - b * s, b * c + a * s), dim=-1).to(x.dtype)

    queries, keys, values = qkv[:, :, :-2].flatten(1, 2), qkv[:, :, -2], qkv[:, :, -1]
    return rotate(queries, q_scale), rotate(keys, k_scale), values


def log_sum_exp(logits: Tensor, columns: int) -> Tensor:
    """Over each row's first `columns`; the rest belong to the vocabulary's padding."""
    return logits[:, :columns].float().logsumexp(dim=-1)


def softmax_gradient(
    logits: Tensor, columns: int, targets: Tensor, weights: Tensor, total: Tensor | None
) -> Tensor:
    """Overwrite the logits with the gradient of sum(weights * log p(targets)).

    A target outside the columns belongs to another rank. `total` is each row's log-sum-exp over
    all ranks, or None if this rank has the whole vocabulary. Returns it in either case.
    """
    total = log_sum_exp(logits, columns) if total is None else total
    gradient = logits.float().sub_(total[:, None]).exp_().neg_()
    gradient[:, columns:] = 0
    here = (targets >= 0) & (targets < columns)
    gradient.scatter_add_(1, (targets * here)[:, None], here[:, None].float())
    logits.copy_(gradient.mul_(weights[:, None]))
    return total
