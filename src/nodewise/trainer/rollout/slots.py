"""The sequences being generated. All their state is on the device, so a step needs no host."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nodewise.cluster.agent import mailbox
from nodewise.trainer.kernels.choose import kernels_for
from nodewise.trainer.kernels.paging import PAGE, Paging
from nodewise.trainer.kernels.plain import Sequences
from nodewise.trainer.model.attention import KVCache
from nodewise.trainer.model.head import Head
from nodewise.trainer.model.interface import Model
from nodewise.trainer.packing import Pack, decoding_pack, round_up
from nodewise.trainer.rollout import kv_cache
from nodewise.trainer.rollout.interface import Answer, Exchange, Sampling
from nodewise.trainer.rollout.lanes import Pass, decode_in_lanes
from nodewise.trainer.rollout.page_table import PageTable, Shape
from nodewise.trainer.rollout.prefill import lay_out
from nodewise.trainer.rollout.sampling import sample
from nodewise.trainer.rollout.scheduler import Start
from nodewise.trainer.rollout.slot_routes import SlotRoutes
from nodewise.trainer.rollout.step_graphs import StepGraphs


class Slots:
    def __init__(
        self, model: Model, sampling: Sampling, shape: Shape, graphs: bool, fp8: bool
    ) -> None:
        self._model, self._sampling, self.shape = model, sampling, shape
        self.cache = kv_cache.Cache(model, fp8)
        # Rows that only pad a step point to one more slot, which is always done.
        rows, device = shape.slots + 1, model.device
        capacity = PAGE * (shape.prompt_pages + shape.answer_pages)
        self._tokens = torch.zeros((rows, capacity + 1), dtype=torch.int64, device=device)
        self._log_probs = torch.zeros((rows, capacity + 1), device=device)
        self._entropy = torch.zeros(rows, device=device)
        self._length, self._limit, self._seed = self._tokens.new_ones((3, rows))
        self._shift = self._tokens.new_zeros(rows) if model.takes_images else None
        self._done = torch.ones(rows, dtype=torch.bool, device=device)
        self._is_stop = self._done.new_zeros(model.vocab_size)
        self._is_stop[[stop for stop in sampling.stop_ids if stop < len(self._is_stop)]] = True
        self._seen = None
        if sampling.repetition_penalty != 1:
            self._seen = self._done.new_zeros((rows, len(self._is_stop)))
        self._prompt_lengths: dict[int, int] = {}
        self._exchanges: dict[int, tuple[Exchange, ...]] = {}
        self._graphs = StepGraphs(model, graphs)
        # Without graphs a GPU waits for the launches of its kernels, which lanes would multiply.
        self._has_lanes = model.layout.pipeline > 1 and (graphs or device.type == "cpu")
        self._routes = SlotRoutes(model, rows, capacity + 1) if sampling.keeps_routes else None
        # Copies that need one another's experts keep in step by whole passes.
        self._has_lanes &= not (self._routes or model.layout.spreads_experts_over_copies)

    def grow(self, pages: int) -> None:
        """The cache moves, so the graphs that point into it must go."""
        self._graphs.clear()
        self.cache.grow(pages)

    def start(self, starts: Sequence[Start], table: PageTable) -> None:
        """Run each prompt once, with what its answers have so far, and draw every next token."""
        device, prefill = self._model.device, lay_out(starts, table, self._model.token_multiple)
        facts = []
        for start, end in zip(starts, prefill.ends, strict=True):
            text = start.tokens
            for slot, request in start.members.items():
                self._prompt_lengths[slot] = length = len(request.prompt)
                self._exchanges[slot] = start.so_far.exchanges if start.so_far else ()
                facts.append((slot, len(text), length + request.max_new_tokens, request.seed, end))
        slots, lengths, limits, seeds, ends = torch.tensor(facts, device=device).t()
        self._length[slots], self._limit[slots], self._seed[slots] = lengths, limits, seeds
        self._done[slots], self._entropy[slots] = False, 0
        for start in starts:
            self._recall(start)
        cache = kv_cache.Prefill(self.cache.pools, torch.from_numpy(prefill.cells).to(device))
        self._extend(prefill.pack.to(device), cache, slots, ends)

    def _recall(self, start: Start) -> None:
        """What a slot must know of the tokens before its next one."""
        if self._shift is not None:
            shift = self._model.position_shift(start.prompt, start.images) if start.images else 0
            self._shift[list(start.members)] = shift
        if self._seen is not None:
            ids = torch.from_numpy(start.tokens).to(self._model.device)
            seen = torch.zeros_like(self._is_stop).index_fill_(0, ids, True)
            self._seen[list(start.members)] = seen
        if so_far := start.so_far:
            (slot,) = start.members
            drawn = slice(len(start.prompt), len(start.prompt) + len(so_far.tokens))
            self._tokens[slot, drawn] = torch.from_numpy(so_far.tokens)
            self._log_probs[slot, drawn] = torch.from_numpy(so_far.log_probs)
            self._entropy[slot] = so_far.summed_entropy
            if self._routes:
                self._routes.recall(slot, drawn, so_far.routes)

    def advance(self, running: list[int], table: PageTable, steps: int) -> None:
        """A slot that finishes meanwhile stays as it is."""
        mailbox.report_progress()
        stages = self._model.layout.pipeline
        # Each lane reads the weights again, which a few rows do not repay.
        if self._has_lanes and len(running) >= stages * self._model.token_multiple:
            self._advance_lanes([self._inputs(lane, table) for lane in table.lanes(stages)], steps)
        else:
            inputs = self._inputs(running, table)
            self._graphs.run((len(inputs[0]), len(inputs[-1])), self._step, inputs, steps)

    def _inputs(self, running: list[int], table: PageTable) -> list[Tensor]:
        """On the host: a step's slots, and then its `Paging`."""
        tiles = table.tiles(running)
        rows, count = len(running), len(tiles)
        if self._graphs.enabled:
            rows, count = bucket(rows), bucket(max(16, count))
        rows = round_up(rows, self._model.token_multiple)
        count = min(count, rows)
        slots = np.array(running + [self.shape.slots] * (rows - len(running)))
        tiles = np.pad(tiles, ((0, count - len(tiles)), (0, 0)), constant_values=-1)
        return list(map(torch.from_numpy, (slots, *table.rows(slots), tiles)))

    def _advance_lanes(self, inputs: list[list[Tensor]], steps: int) -> None:
        """A graph holds one chunk's pass, and none of the traffic between the stages."""
        lanes = [[x.to(self._model.device) for x in lane] for lane in inputs]

        def run(own: Pass, received: Tensor | None) -> Tensor:
            lane, work = lanes[own.lane], functools.partial(self._chunk_step, own.chunk)
            key = len(lane[0]), len(lane[-1]), own.chunk
            return self._graphs.run(key, work, lane if received is None else [*lane, received])

        def keep(lane: int, drawn: Tensor) -> None:
            self._keep(drawn, lanes[lane][0])

        decode_in_lanes(self._model, [len(lane[0]) for lane in lanes], steps, run, keep)

    def finished(self, running: list[int]) -> dict[int, Answer]:
        done = self._done.tolist()
        return self.answers([slot for slot in running if done[slot]])

    def answers(self, slots: list[int]) -> dict[int, Answer]:
        """As far as they have come."""
        if not slots:
            return {}
        kept = (self._tokens, self._log_probs, self._length, self._entropy)
        chosen, answers = torch.tensor(slots, device=self._model.device), {}
        rows = zip(slots, *(tensor[chosen].cpu().numpy() for tensor in kept), strict=True)
        for slot, tokens, log_probs, length, entropy in rows:
            new = slice(self._prompt_lengths[slot], length)
            truncated = tokens[length - 1] not in self._sampling.stop_ids
            own = tokens[new].copy(), log_probs[new].copy(), float(entropy)
            routes = self._routes.read(slot, new) if self._routes else None
            answers[slot] = Answer(*own, truncated, self._exchanges[slot], routes)
        return answers

    def _step(self, slots: Tensor, *paging: Tensor) -> None:
        cache = kv_cache.Decode(self.cache.pools, Paging(*paging))
        self._extend(self._last_tokens(slots), cache, slots, None)

    def _chunk_step(self, chunk: int, slots: Tensor, *others: Tensor) -> Tensor:
        """`others` are the paging, and then any hidden states from the chunk before."""
        paging, received = others[: len(Paging._fields)], others[len(Paging._fields) :]
        cache = kv_cache.Decode(self.cache.pools, Paging(*paging))
        draw = functools.partial(self._draw, slots, self._length[slots], None)
        return self._model.infer_chunk(chunk, self._last_tokens(slots), draw, cache, *received)

    def _last_tokens(self, slots: Tensor) -> Pack:
        positions = self._length[slots] - 1
        ids = self._tokens[slots, positions]
        shifts = None if self._shift is None else self._shift[slots]
        return decoding_pack(ids, positions, shifts)

    def _extend(self, pack: Pack, cache: KVCache, slots: Tensor, ends: Tensor | None) -> None:
        """Add a token to each slot, from the hidden states at `ends`, or from all."""
        model, lengths = self._model, self._length[slots]
        pack = self._routes.recording(pack) if self._routes else pack
        drawn = model.infer(pack, functools.partial(self._draw, slots, lengths, ends), cache)
        if self._routes:
            self._routes.keep(pack, slots, lengths, ends)
        if drawn is None:
            drawn = self._entropy.new_empty((3, len(slots)))
        if model.layout.pipeline > 1:
            group = model.groups.of["pipeline"]
            dist.broadcast(drawn, group=group, group_src=model.layout.pipeline - 1)
        self._keep(drawn, slots)

    def _draw(
        self, slots: Tensor, lengths: Tensor, ends: Tensor | None, head: Head, hidden: Tensor
    ) -> Tensor:
        logits = head.logits(hidden if ends is None else hidden[ends])
        seen = None if self._seen is None else self._seen[slots]
        return sample(logits, self._sampling, self._seed[slots], lengths, seen)

    def _keep(self, drawn: Tensor, slots: Tensor) -> None:
        own = (self._tokens, self._log_probs, self._entropy, self._length, self._limit, self._done)
        kernels_for(drawn.device).append_tokens(drawn, slots, Sequences(*own), self._is_stop)
        if self._seen is not None:
            tokens = self._tokens[slots, self._length[slots] - 1]
            self._seen[slots, tokens] = torch.ones_like(tokens, dtype=torch.bool)


def bucket(rows: int) -> int:
    """Few sizes, so few graphs: powers of two, and above 128 also halfway between them."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 128 < rows <= power * 3 // 4 else power
