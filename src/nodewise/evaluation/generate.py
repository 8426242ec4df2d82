"""Greedy decoding on the training model, at whatever layout it has."""

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from nodewise.training.attention import attend, without_cudnn
from nodewise.training.model import Model
from nodewise.training.packing import Pack, pack_prompts


class _KeyValueCache:
    """Per layer, [sequences, KV heads, capacity, dim]. The first pack brings the prompts."""

    def __init__(self, lengths: list[int], new_tokens: int, device: torch.device) -> None:
        self._count, self._capacity = len(lengths), max(lengths) + new_tokens
        self._rows = torch.arange(self._count).repeat_interleave(torch.tensor(lengths)).to(device)
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.filled = max(lengths)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pack: Pack) -> Tensor:
        is_prompt = layer not in self._layers
        if is_prompt:
            shape = (self._count, k.shape[1], self._capacity, k.shape[2])
            self._layers[layer] = (k.new_zeros(shape), v.new_zeros(shape))
        keys, values = self._layers[layer]
        rows = self._rows if is_prompt else torch.arange(self._count, device=q.device)
        positions = pack.positions[: len(rows)]
        keys[rows, :, positions], values[rows, :, positions] = k[: len(rows)], v[: len(rows)]
        if is_prompt:
            return attend(q, k, v, pack)
        visible = torch.arange(self.filled, device=q.device) <= positions[:, None, None, None]
        # A group's queries share their keys, so they can pass for one head's several positions.
        queries = q[: self._count].unflatten(1, (k.shape[1], -1))
        with without_cudnn():
            out = F.scaled_dot_product_attention(
                queries, keys[:, :, : self.filled], values[:, :, : self.filled], visible
            )
        return F.pad(out.flatten(1, 2), (0, 0, 0, 0, 0, len(q) - self._count))


def generate(
    model: Model, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_ids: Collection[int]
) -> list[list[int]]:
    """Each prompt's continuation, without its stop token. All ranks of a replica call this."""
    lengths = [len(prompt) for prompt in prompts]
    cache = _KeyValueCache(lengths, max_new_tokens, model.device)
    batch = pack_prompts(prompts, model.token_multiple)
    answers: list[list[int]] = [[] for _ in prompts]
    unfinished = set(range(len(prompts)))
    for made in range(max_new_tokens):
        batch.cache = cache
        tokens = _next_tokens(model, batch.to(model.device), len(prompts))
        unfinished -= {row for row in unfinished if tokens[row] in stop_ids}
        if not unfinished:
            break
        for row in unfinished:
            answers[row].append(tokens[row])
        batch = pack_prompts([[token] for token in tokens], model.token_multiple)
        batch.positions[: len(prompts)] = torch.tensor(lengths) + made
        cache.filled += 1
    return answers


def _next_tokens(model: Model, batch: Pack, count: int) -> list[int]:
    last = batch.boundaries[1 : count + 1] - 1
    tokens = model.infer(batch, lambda head, hidden: head.logits(hidden[last]).argmax(dim=-1))
    if tokens is None:
        tokens = torch.empty(count, dtype=torch.int64, device=model.device)
    if model.layout.pipeline > 1:
        group = parallel_state.get_pipeline_model_parallel_group()
        dist.broadcast(tokens, group=group, group_src=model.layout.pipeline - 1)
    return tokens.tolist()
