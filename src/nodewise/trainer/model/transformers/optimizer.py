"""AdamW on each rank's shards, and the checkpoint of them."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from nodewise.cluster.agent import mailbox
from nodewise.core.config.schema import Config
from nodewise.core.learning_rate import learning_rate
from nodewise.models.checkpoints.own_names import Rows, load_rows, save_rows
from nodewise.trainer.model.adamw import State, Update, clipping_scale, gradient_norm
from nodewise.trainer.model.host_memory import HostMemory
from nodewise.trainer.model.interface import Model, Optimizer, Snapshot
from nodewise.trainer.model.transformers.sharding import Sharding, local
from nodewise.trainer.timers import Clock

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedAdamW(Optimizer):
    def __init__(
        self,
        model: Model,
        sharding: Sharding,
        seldom_used: Sequence[str],
        config: Config,
        total_steps: int,
        clock: Clock,
    ) -> None:
        self._seldom_used = [name for name in seldom_used if name in sharding.trained]
        self._model, self._sharding, self._clock = model, sharding, clock
        self._train, self._total_steps = config.train, total_steps
        self._updates_per_step, self._steps, self._updates = config.updates_per_step, 0, 0
        self._offloads = config.parallel.offload == "optimizer"
        shards = [local(weight) for weight in sharding.trained.values() for _ in _MOMENTS]
        if self._offloads:
            moments = (memory := HostMemory(model.device)).like(shards)
            weakref.finalize(self, memory.release)
        else:
            moments = list(map(torch.zeros_like, shards))
        pairs = zip(moments[::2], moments[1::2], strict=True)
        self._moments = dict(zip(sharding.trained, pairs, strict=True))

    @property
    def lr(self) -> float:
        return learning_rate(self._train, self._steps, self._total_steps)

    def zero_gradients(self) -> None:
        for weight in self._sharding.trained.values():
            weight.grad = None

    def step(self) -> Tensor:
        sharding = self._sharding
        gradients = {
            name: local(w.grad) for name, w in sharding.trained.items() if w.grad is not None
        }
        gradients = {name: gradient for name, gradient in gradients.items() if gradient.numel()}
        counted = [gradient for name, gradient in gradients.items() if sharding.owns(name)]
        norm = gradient_norm(counted, self._model, self._clock)
        sharding.drop_gathered()
        scale = clipping_scale(norm, self._train.clip_grad)
        update = Update(self._train, self.lr, self._updates, scale)
        idle = self._idle(gradients)
        for decays in (False, True):
            names = [n for n in gradients if self._decays(n) == decays and n not in idle]
            states = [State(local(sharding.trained[n]), *self._moments[n]) for n in names]
            own, decay = [gradients[name] for name in names], decays * self._train.weight_decay
            if self._offloads:
                for state, gradient in zip(states, own, strict=True):
                    update.apply_offloaded(state, gradient, decay)
            else:
                update.apply(states, own, decay)
        self._updates += 1
        # Generation, and the reference model's pass, have use for their memory.
        self.zero_gradients()
        return norm

    def _idle(self, gradients: dict[str, Tensor]) -> set[str]:
        """As in torch's AdamW, a weight with no gradient does not decay. Asking stalls a GPU."""
        if not self._seldom_used:
            return set()
        no = torch.zeros((), dtype=torch.bool, device=self._model.device)
        own = [gradients[name].any() if name in gradients else no for name in self._seldom_used]
        dist.all_reduce(votes := torch.stack(own).int())
        return {name for name, n in zip(self._seldom_used, votes.tolist(), strict=True) if not n}

    def _decays(self, name: str) -> bool:
        return self._sharding.trained[name].ndim > 1 and not name.endswith("bias")

    def advance(self) -> None:
        self._steps += 1

    @contextlib.contextmanager
    def params_gathered(self) -> Iterator[None]:
        """A pass gathers them by itself."""
        yield

    def finish(self) -> None:
        """Nothing is under way between two steps."""

    def moments(self, name: str) -> dict[str, Rows]:
        own = zip(_MOMENTS, self._moments.get(name, ()), strict=False)
        return {f"optimizer.{key}.{name}": self._sharding.rows(name, like) for key, like in own}

    def load(self, folder: Path, step: int) -> None:
        wanted = {key: rows for name in self._moments for key, rows in self.moments(name).items()}
        load_rows(folder, wanted, mailbox.report_progress)
        self._steps, self._updates = step, step * self._updates_per_step

    def make_snapshot(self) -> Snapshot:
        return _Snapshot(self, self._sharding, self._model)


class _Snapshot(Snapshot):
    def __init__(self, optimizer: ShardedAdamW, sharding: Sharding, model: Model) -> None:
        self._moments, self._sharding = weakref.WeakMethod(optimizer.moments), sharding
        self._memory, self._dtype = HostMemory(model.device), model.dtype
        self._saved = sharding.trained if model.adapters else sharding.tensors
        self._taken: dict[str, Rows] = {}

    def take(self, folder: Path, step: int) -> None:
        sharding, moments, live = self._sharding, self._moments(), dict[str, Rows]()
        assert moments
        for name in filter(sharding.owns, self._saved):
            live |= {name: sharding.rows(name), **moments(name)}
        copies = self._memory.copies([rows.tensor for rows in live.values()])
        self._taken = {
            key: rows._replace(tensor=copy)
            for (key, rows), copy in zip(live.items(), copies, strict=True)
        }

    def write(self, folder: Path, group: dist.ProcessGroup) -> None:
        # Rank 0 clears what an earlier launch left, and must have done so.
        dist.barrier(group)
        save_rows(folder, self._taken, self._dtype, mailbox.report_progress, group)

    def release(self) -> None:
        self._taken = {}
        self._memory.release()
