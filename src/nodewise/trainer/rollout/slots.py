"""The sequences being generated. All their state is on the device, so a step needs no host."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nodewise.cluster.agent import mailbox
from nodewise.trainer import memory
from nodewise.trainer.model.gpt import Model
from nodewise.trainer.model.head import Head
from nodewise.trainer.packing import Pack, pack_prompts, round_up
from nodewise.trainer.rollout import kv_cache
from nodewise.trainer.rollout.interface import Answer, Request, Sampling
from nodewise.trainer.rollout.sampling import sample

# Slots with the requests that they take, all of one prompt.
Group = dict[int, Request]


class Slots:
    def __init__(
        self, model: Model, sampling: Sampling, count: int, capacity: int, graphs: bool
    ) -> None:
        self._model, self._sampling, self.count, self.capacity = model, sampling, count, capacity
        # Rows that only pad a step point to one more slot, which is always done.
        rows, device = count + 1, model.device
        self._cache = kv_cache.allocate(model, rows, capacity)
        self._tokens = torch.zeros((rows, capacity + 1), dtype=torch.int64, device=device)
        self._log_probs = torch.zeros((rows, capacity + 1), device=device)
        self._entropy = torch.zeros(rows, device=device)
        self._length, self._limit, self._seed = self._tokens.new_ones((3, rows))
        self._done = torch.ones(rows, dtype=torch.bool, device=device)
        self._is_stop = self._done.new_zeros(model.architecture.vocab_size)
        self._is_stop[[stop for stop in sampling.stop_ids if stop < len(self._is_stop)]] = True
        self._seen = None
        if sampling.repetition_penalty != 1:
            self._seen = self._done.new_zeros((rows, len(self._is_stop)))
        self._prompt_lengths: dict[int, int] = {}
        self._pool = torch.cuda.graph_pool_handle() if graphs else None
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._recorded_buffers: list[Tensor] = []

    def start(self, groups: Sequence[Group]) -> None:
        """Run each group's prompt once, and draw every member's first token."""
        prompts = [next(iter(group.values())).prompt for group in groups]
        pack = pack_prompts(prompts, self._model.token_multiple)
        edges = pack.boundaries.tolist()
        members = [(n, slot, r) for n, group in enumerate(groups) for slot, r in group.items()]
        facts = [
            (slot, len(r.prompt), len(r.prompt) + r.max_new_tokens, r.seed, edges[n + 1] - 1)
            for n, slot, r in members
        ]
        self._prompt_lengths |= {slot: length for slot, length, *_ in facts}
        copies = [(np.arange(edges[n], edges[n + 1]), slot) for n, slot, _ in members]
        pairs = np.concatenate([np.stack(np.broadcast_arrays(*c)) for c in copies], axis=1)
        device = self._model.device
        pack, (places, owners) = pack.to(device), torch.from_numpy(pairs).to(device)
        slots, lengths, limits, seeds, ends = torch.tensor(facts, device=device).t()
        self._length[slots], self._limit[slots], self._seed[slots] = lengths, limits, seeds
        self._done[slots], self._entropy[slots] = False, 0
        if self._seen is not None:
            self._seen[slots] = False
            self._seen[owners, pack.ids[places]] = True
        pack.cache = kv_cache.Prefill(self._cache, places, owners)
        self._extend(pack, slots, ends)

    def advance(self, running: list[int], steps: int) -> None:
        """A slot that finishes meanwhile stays as it is."""
        mailbox.report_progress()
        size = len(running) if self._pool is None else _bucket(len(running))
        size = round_up(size, self._model.token_multiple)
        slots = torch.tensor(running + [self.count] * (size - len(running)))
        if self._pool is None or size not in self._graphs:
            slots = slots.to(self._model.device)
            for _ in range(steps):
                self._step(slots)
            if self._pool is not None:
                self._record(slots)
            return
        graph, recorded = self._graphs[size]
        recorded.copy_(slots)
        for _ in range(steps):
            graph.replay()

    def finished(self, running: list[int]) -> dict[int, Answer]:
        done = self._done.tolist()
        if not (slots := [slot for slot in running if done[slot]]):
            return {}
        kept = (self._tokens, self._log_probs, self._length, self._entropy)
        chosen, answers = torch.tensor(slots, device=self._model.device), {}
        rows = zip(slots, *(tensor[chosen].cpu().numpy() for tensor in kept), strict=True)
        for slot, tokens, log_probs, length, entropy in rows:
            new = slice(self._prompt_lengths[slot], length)
            truncated = tokens[length - 1] not in self._sampling.stop_ids
            answers[slot] = Answer(
                tokens[new].copy(), log_probs[new].copy(), float(entropy), truncated
            )
        return answers

    def _record(self, slots: Tensor) -> None:
        """After a step of this size has run, since compiling cannot be recorded."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            self._step(slots)
        self._graphs[len(slots)] = graph, slots
        # Megatron gathers into buffers that it replaces, and frees, when a longer pack comes.
        self._recorded_buffers += parallel_state.get_global_memory_buffer().buffer.values()
        memory.count_graphs(self._model.device)

    def _step(self, slots: Tensor) -> None:
        positions, unused = self._length[slots] - 1, slots[:0]
        ids = self._tokens[slots, positions]
        pack = Pack((1,) * len(slots), ids, positions, unused, unused, unused)
        pack.cache = kv_cache.Decode(self._cache, slots)
        self._extend(pack, slots, None)

    def _extend(self, pack: Pack, slots: Tensor, ends: Tensor | None) -> None:
        """Add a token to each slot, from the hidden states at `ends`, or from all."""
        model, lengths = self._model, self._length[slots]

        def draw(head: Head, hidden: Tensor) -> Tensor:
            logits = head.logits(hidden if ends is None else hidden[ends])
            seen = None if self._seen is None else self._seen[slots]
            return sample(logits, self._sampling, self._seed[slots], lengths, seen)

        drawn = model.infer(pack, draw)
        if drawn is None:
            drawn = self._entropy.new_empty((3, len(slots)))
        if model.layout.pipeline > 1:
            group = parallel_state.get_pipeline_model_parallel_group()
            dist.broadcast(drawn, group=group, group_src=model.layout.pipeline - 1)
        # Logits that are not finite can give an id beyond the vocabulary.
        tokens, live = drawn[0].long().clamp_(0, len(self._is_stop) - 1), ~self._done[slots]
        self._tokens[slots, lengths], self._log_probs[slots, lengths] = tokens, drawn[1]
        self._entropy[slots] += drawn[2] * live
        self._length[slots] = lengths = lengths + live
        self._done[slots] = ~live | self._is_stop[tokens] | (lengths >= self._limit[slots])
        if self._seen is not None:
            self._seen[slots, tokens] = torch.ones_like(live)


def _bucket(rows: int) -> int:
    """Few sizes, so few graphs: powers of two, and above 128 also halfway between them."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 128 < rows <= power * 3 // 4 else power
