"""Our generator: continuous batching on the training model, at whatever layout it has."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from nodewise.trainer import memory
from nodewise.trainer.kernels.choose import Kernels, kernels_for
from nodewise.trainer.model.interface import Model
from nodewise.trainer.packing import round_up
from nodewise.trainer.rollout.interface import Answer, Request, Sampling
from nodewise.trainer.rollout.kv_cache import bytes_per_token
from nodewise.trainer.rollout.slots import Group, Slots

# Shares of the spare memory: the most that the cache takes, and keeps before training has run.
_TAKEN, _KEPT = 0.7, 0.05


class Decoder:
    def __init__(self, model: Model, sampling: Sampling, batch_size: int, graphs: bool) -> None:
        self._model, self._sampling, self._batch_size = model, sampling, batch_size
        # The plain kernels ask the device for a length, which a graph cannot.
        self._graphs = graphs and kernels_for(model.device) != Kernels()
        self._kept: Slots | None = None
        self._has_run = False
        on_cpu = model.device.type == "cpu"
        # Tokens between two looks at which sequences have finished. A look stalls a GPU.
        self._steps_at_once = 1 if on_cpu else 8
        self._prefill_tokens = 2048 if on_cpu else 16_384

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Answer]]:
        if not requests:
            return
        slots = self._slots_for(requests)
        same_prompt = itertools.groupby(range(len(requests)), lambda n: requests[n].prompt)
        waiting = collections.deque(
            part for _, run in same_prompt for part in itertools.batched(run, slots.count)
        )
        # The request in each busy slot.
        running: dict[int, int] = {}
        while waiting or running:
            # A prefill holds up all that runs, so it waits until it can fill several slots.
            if slots.count - len(running) >= slots.count // 8:
                while groups := self._admit(requests, waiting, running, slots.count):
                    slots.start(groups)
            slots.advance(list(running), self._steps_at_once)
            for slot, answer in slots.finished(list(running)).items():
                yield running.pop(slot), answer

    def _admit(
        self,
        requests: Sequence[Request],
        waiting: collections.deque[tuple[int, ...]],
        running: dict[int, int],
        count: int,
    ) -> list[Group]:
        """Move as many groups into free slots as one prefill takes."""
        free = [slot for slot in range(count) if slot not in running]
        groups, room = [], self._prefill_tokens
        while waiting and len(waiting[0]) <= len(free) and room > 0:
            taken = {free.pop(): number for number in waiting.popleft()}
            running |= taken
            groups.append({slot: requests[number] for slot, number in taken.items()})
            room -= len(requests[min(taken.values())].prompt)
        return groups

    def _slots_for(self, requests: Sequence[Request]) -> Slots:
        model, wanted = self._model, min(self._batch_size, len(requests))
        capacity = round_up(max(len(r.prompt) + r.max_new_tokens for r in requests), 64)
        if self._kept and self._kept.count >= wanted and self._kept.capacity >= capacity:
            return self._kept
        self._kept = None
        slot = capacity * bytes_per_token(model)
        keepable = _KEPT * (now := memory.spare_now(model.device))
        if self._graphs and self._has_run:
            keepable = max(keepable, memory.spare_at_peak(model.device) / 2)
        own = torch.tensor([now // slot, int(keepable // slot), self._graphs], device=model.device)
        if model.layout.replica_size > 1:
            dist.all_reduce(own, dist.ReduceOp.MIN, model.groups.replica)
        fitting, kept, graphs = own.tolist()
        count = max(1, min(wanted, int(_TAKEN * fitting) - 1))
        slots, self._has_run = Slots(model, self._sampling, count, capacity, bool(graphs)), True
        # Keeping the cache keeps its graphs. A large one must make way for the activations.
        if graphs and count < kept:
            self._kept = slots
        return slots
