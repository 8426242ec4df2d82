"""One training step, and its metrics."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nodewise.config.schema import Config
from nodewise.models.flops import peak_flops, step_flops
from nodewise.training import runtime
from nodewise.training.batches import Batch
from nodewise.training.clock import Clock
from nodewise.training.graphs import GRAPH_MULTIPLE, LayerGraphs
from nodewise.training.head import Head
from nodewise.training.model import Model
from nodewise.training.optimizer import Optimizer
from nodewise.training.packing import Pack

Metrics = dict[str, Any]


class Trainer:
    def __init__(self, model: Model, config: Config, total_steps: int) -> None:
        self.model = model
        self._trained_layers = config.train.last_layers
        if self._trained_layers:
            model.train_only_last(self._trained_layers)
        model.recompute(config.parallel.recompute, config.parallel.recompute_layers)
        self.optimizer = Optimizer(model, config.train, total_steps, config.parallel.overlap)
        wanted = config.train.cuda_graphs and config.parallel.recompute == "none"
        self._graphs = LayerGraphs(model) if wanted and LayerGraphs.can_run(model) else None
        # A pack's length must be a multiple of this.
        self.token_multiple = GRAPH_MULTIPLE if self._graphs else model.token_multiple
        self._clock = model.config.timers = Clock(model.device)
        on_tensor_cores = model.device.type == "cuda" and model.dtype == torch.bfloat16
        self._peak = peak_flops(torch.cuda.get_device_name()) if on_tensor_cores else None

    def step(self, next_batch: Callable[[], Batch]) -> Metrics:
        started, lr = time.perf_counter(), self.optimizer.lr
        with self._clock.phase("data"):
            batch = next_batch()
            packs = [pack.to(self.model.device) for pack in batch.packs]
        loss, norm = self.enqueue(packs, batch.targets)
        return {"train/lr": lr} | self._measure(batch, loss, norm, started)

    def enqueue(self, packs: list[Pack], targets: int) -> tuple[Tensor, Tensor]:
        """All of a step's work on the device. The host waits for none of it."""
        with self._clock.phase("optimizer"):
            self.optimizer.zero_gradients()
        with self._clock.phase("passes"):
            loss = self.forward_backward(packs, targets)
        with self._clock.phase("optimizer"):
            return loss, self.optimizer.step()

    def forward_backward(self, packs: list[Pack], targets: int) -> Tensor:
        """Returns this rank's share of the mean loss over the `targets` tokens of all ranks."""
        model, scale = self.model, 1 / max(1, targets)
        unused_count = torch.zeros((), dtype=torch.int, device=model.device)
        # Overlapped traffic is driven by hooks on the first and last passes; a replay runs none.
        for pack in packs[1:-1] if self.optimizer.overlaps else packs:
            if self._graphs and self._graphs.takes(pack):
                pack.replay = self._graphs.replay

        def forward(waiting: Iterator[Pack], chunk: Any) -> tuple[Tensor, Any]:
            pack = next(waiting)

            def loss(head: Head, hidden: Tensor) -> Tensor:
                return head.loss(pack.at_targets(hidden), pack.targets, scale)

            return model.forward(chunk, pack, loss), lambda out: (out, unused_count, out.detach())

        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(packs) for _ in self.optimizer.chunks],
            model=self.optimizer.chunks,
            num_microbatches=len(packs),
            seq_length=len(packs[0]),
            micro_batch_size=1,
            forward_only=False,
        )
        return torch.stack(losses).sum() if model.speaks else unused_count.float()

    def _measure(self, batch: Batch, loss: Tensor, norm: Tensor, started: float) -> Metrics:
        model, spent = self.model, self._clock.read()
        spent["wait"] = spent.pop("passes") - spent["compute"]
        phases = sorted(spent)
        own = [loss.item(), runtime.peak_memory_gb(model.device), *(spent[p] for p in phases)]
        ranks = torch.tensor([own], dtype=torch.float64)
        if model.layout.world > 1:
            gathered = ranks.new_empty((model.layout.world, len(own)), device=model.device)
            dist.all_gather_into_tensor(gathered, ranks.to(model.device))
            ranks = gathered.cpu()
        seconds = time.perf_counter() - started
        flops = step_flops(model.architecture, batch.lengths, batch.targets, self._trained_layers)
        return {
            "train/loss": ranks[:, 0].sum().item(),
            "train/grad_norm": norm.item(),
            "train/tokens": sum(batch.lengths),
            "perf/tokens_per_s": sum(batch.lengths) / seconds,
            "perf/mfu": flops / (seconds * self._peak * model.layout.world) if self._peak else None,
            "perf/max_memory_allocated_gb": ranks[:, 1].max().item(),
            "timing_s/step": seconds,
            **{f"timing_s/{p}": ranks[:, 2 + n].mean().item() for n, p in enumerate(phases)},
        }
