"""Draws a token from each row of logits.

The Gumbel trick picks a block of the vocabulary, and then a token in it. That needs little noise,
and unlike a cumulative sum it hardly ever turns a rounding error into another token.
"""

import torch
from torch import Tensor

from nodewise.trainer.kernels.choose import kernels_for
from nodewise.trainer.rollout.interface import Sampling

_BLOCK = 512
_NEVER = -1e20


def sample(
    logits: Tensor, sampling: Sampling, seeds: Tensor, positions: Tensor, seen: Tensor | None
) -> Tensor:
    """[3, rows]: the tokens, their log-probabilities and the entropies. fp32 holds any id."""
    block_sums, scale = kernels_for(logits.device).block_sums, 1 / (sampling.temperature or 1)
    totals, means = block_sums(logits, scale, _BLOCK)
    total = totals.logsumexp(dim=1)
    entropies = total - (totals.softmax(dim=1) * means).sum(dim=1)
    shaped = _shaped(logits, sampling, seen)
    if sampling.temperature:
        totals = totals if shaped is logits else block_sums(shaped, scale, _BLOCK)[0]
        noise = _gumbel(seeds, positions, _BLOCK + totals.shape[1])
        starts = _BLOCK * (totals + noise[:, _BLOCK:]).argmax(dim=1, keepdim=True)
        ids, last = starts + torch.arange(_BLOCK, device=logits.device), logits.shape[1] - 1
        scores = shaped.gather(1, ids.clamp(max=last)).float() * scale + noise[:, :_BLOCK]
        tokens = starts + scores.masked_fill_(ids > last, _NEVER).argmax(dim=1, keepdim=True)
    else:
        tokens = shaped.argmax(dim=1, keepdim=True)
    log_probs = logits.gather(1, tokens)[:, 0].float() * scale - total
    return torch.stack((tokens[:, 0].float(), log_probs, entropies))


def _shaped(logits: Tensor, sampling: Sampling, seen: Tensor | None) -> Tensor:
    """The penalty, then top-k, then top-p. Tokens that tie with the last one kept are kept too."""
    if seen is not None:
        logits, penalty = logits.float(), sampling.repetition_penalty
        logits = torch.where(
            seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits
        )
    if not sampling.temperature or not (sampling.top_k or sampling.top_p < 1):
        return logits
    if 0 < sampling.top_k < logits.shape[1]:
        best = logits.topk(sampling.top_k).values
    else:
        best = logits.sort(descending=True).values
    least = best[:, -1:]
    if sampling.top_p < 1:
        mass = (best.float() / sampling.temperature).softmax(dim=1).cumsum(dim=1)
        least = best.gather(1, (mass[:, :-1] < sampling.top_p).sum(dim=1, keepdim=True))
    return logits.masked_fill(logits < least, _NEVER)


def _gumbel(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """A function of the seed and the position alone: SplitMix64, in wrapping signed integers."""
    counters = positions[:, None] * count + torch.arange(count, device=seeds.device)
    x = seeds[:, None] + counters * (0x9E3779B97F4A7C15 - 2**64)
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (odd - 2**64)
    uniform = ((x >> 41).float() + (2**22 + 0.5)) * 2**-23
    return uniform.log_().neg_().log_().neg_()
