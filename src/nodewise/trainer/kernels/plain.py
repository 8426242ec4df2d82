"""Every kernel in plain torch. CPUs run these, and the fused kernels are tested against them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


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


def log_sum_exp(logits: Tensor, columns: int, scale: float) -> Tensor:
    """Over each row's first `columns`, times `scale`. The rest are the vocabulary's padding."""
    return (logits[:, :columns].float() * scale).logsumexp(dim=-1)


def softmax_gradient(
    logits: Tensor,
    columns: int,
    scale: float,
    targets: Tensor,
    weights: Tensor,
    total: Tensor | None,
) -> Tensor:
    """Overwrite the logits with the gradient of sum(weights * log p(targets)).

    A target outside the columns belongs to another rank. `total` is each row's log-sum-exp over
    all ranks, or None if this rank has the whole vocabulary. Returns it in either case.
    """
    total = log_sum_exp(logits, columns, scale) if total is None else total
    gradient = logits.float().mul_(scale).sub_(total[:, None]).exp_().neg_()
    gradient[:, columns:] = 0
    here = (targets >= 0) & (targets < columns)
    gradient.scatter_add_(1, (targets * here)[:, None], here[:, None].float())
    logits.copy_(gradient.mul_(scale * weights[:, None]))
    return total


def attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor
) -> Tensor:
    """Store each row's new key and value, and attend to its slot's positions up to its own.

    `q`, `k` and `v` are [rows, heads, dim]; the cache is [slots, KV heads, capacity, dim].
    """
    keys[slots, :, positions], values[slots, :, positions] = k, v
    longest = int(positions.max()) + 1
    visible = torch.arange(longest, device=q.device) <= positions[:, None, None, None]
    past = (x[:, :, :longest].index_select(0, slots) for x in (keys, values))
    # A group's queries share their keys, so they can pass for one head's several positions.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = F.scaled_dot_product_attention(
            q.unflatten(1, (k.shape[1], -1)), next(past), next(past), visible
        )
    return out.flatten(1, 2)


def block_sums(logits: Tensor, scale: float, block: int) -> tuple[Tensor, Tensor]:
    """For each block of a row's scaled logits: its log-sum-exp, and its mean under its softmax."""
    blocks = F.pad(logits.float() * scale, (0, -logits.shape[1] % block), value=-1e30)
    blocks = blocks.unflatten(1, (-1, block))
    peaks = blocks.amax(dim=-1)
    shares = (blocks - peaks[..., None]).exp_()
    masses = shares.sum(dim=-1)
    return peaks + masses.log(), shares.mul_(blocks).sum(dim=-1) / masses
