"""One update of the weights, under whatever loss, and the measurement of a step."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from nodewise.core.config.devices import recognise
from nodewise.core.config.schema import Config
from nodewise.core.config.sections.cluster import DeviceFigures
from nodewise.data.samples import Sample
from nodewise.models.layout import Layout
from nodewise.trainer import memory
from nodewise.trainer.batches import Batch, make_batch
from nodewise.trainer.model.cuda_graphs import LayerGraphs
from nodewise.trainer.model.gpt import Model
from nodewise.trainer.model.head import Head
from nodewise.trainer.optimizer import Optimizer
from nodewise.trainer.packing import Pack, round_up
from nodewise.trainer.timers import Clock

Metrics = dict[str, Any]
# A micro-batch's share of the loss, from its number and the hidden states at its targets.
Loss = Callable[[int, Head, Tensor], Tensor]


class Trainer:
    def __init__(self, model: Model, config: Config, total_steps: int) -> None:
        self.model, self.config = model, config
        if config.train.last_layers:
            model.train_only_last(config.train.last_layers)
        model.recompute(config.parallel.recompute, config.parallel.recompute_layers)
        self.clock = model.config.timers = Clock(model.device)
        self.optimizer = Optimizer(model, config, total_steps, self.clock)
        wanted = config.train.cuda_graphs and config.parallel.recompute == "none"
        self._graphs = LayerGraphs(model) if wanted and LayerGraphs.can_run(model) else None
        on_tensor_cores = model.device.type == "cuda" and model.dtype == torch.bfloat16
        self._peak = _peak_flops(config) if on_tensor_cores else None

    def batch(self, samples: Sequence[Sample]) -> Batch:
        """This rank's part of the samples."""
        model = self.model

        def size(tokens: int) -> int:
            padded = self._graphs.padded(tokens) if self._graphs else tokens
            return round_up(padded, model.token_multiple)

        return make_batch(samples, model.layout, model.data_rank, size, self.config.train.packing)

    def update(self, packs: list[Pack], loss: Loss) -> tuple[Tensor, Tensor]:
        """This rank's share of the loss, and the gradient's norm. The host waits for neither."""
        with self.clock.phase("optimizer"):
            self.optimizer.zero_gradients()
        with self.clock.phase("passes"):
            share = self.forward_backward(packs, loss)
        with self.clock.phase("optimizer"):
            return share, self.optimizer.step()

    def forward_backward(self, packs: list[Pack], loss: Loss) -> Tensor:
        model = self.model
        unused_count = torch.zeros((), dtype=torch.int, device=model.device)
        if self._graphs:
            # Hooks on the first and last passes drive overlapped traffic; a replay runs none.
            self._graphs.assign(packs[1:-1] if self.optimizer.overlaps else packs)

        def forward(waiting: Iterator[tuple[int, Pack]], chunk: Any) -> tuple[Tensor, Any]:
            number, pack = next(waiting)
            out = model.forward(chunk, pack, lambda h, x: loss(number, h, pack.at_targets(x)))
            return out, lambda out: (out, unused_count, out.detach())

        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[enumerate(packs) for _ in self.optimizer.chunks],
            model=self.optimizer.chunks,
            num_microbatches=len(packs),
            seq_length=len(packs[0]),
            micro_batch_size=1,
            forward_only=False,
        )
        return torch.stack(losses).sum() if model.speaks else unused_count.float()

    def measure(
        self, started: float, tokens: int, flops: int, loss: Tensor, norm: Tensor
    ) -> Metrics:
        """Wait for the step that began at `started`. `tokens` and `flops` are over all ranks."""
        model, spent = self.model, self.clock.read()
        peers = spent.pop("optimizer's wait", 0.0)
        spent["wait"] = spent.pop("passes") - spent["compute"] + peers
        spent["optimizer"] -= peers
        phases = sorted(spent)
        own = [loss.item(), memory.peak_gb(model.device), *(spent[p] for p in phases)]
        ranks = torch.tensor([own], dtype=torch.float64)
        if model.layout.world > 1:
            gathered = ranks.new_empty((model.layout.world, len(own)), device=model.device)
            dist.all_gather_into_tensor(gathered, ranks.to(model.device))
            ranks = gathered.cpu()
        seconds = time.perf_counter() - started
        return {
            "train/loss": ranks[:, 0].sum().item(),
            "train/grad_norm": norm.item(),
            "train/tokens": tokens,
            "perf/tokens_per_s": tokens / seconds,
            "perf/mfu": flops / (seconds * self._peak * model.layout.world) if self._peak else None,
            "perf/max_memory_allocated_gb": ranks[:, 1].max().item(),
            "timing_s/step": seconds,
            **{f"timing_s/{p}": ranks[:, 2 + n].mean().item() for n, p in enumerate(phases)},
            **(_imbalance(ranks[:, 2 + phases.index("compute")], model.layout)),
        }


def _imbalance(compute: Tensor, layout: Layout) -> Metrics:
    """From each rank's seconds. Ranks are compared with those that hold the same stage."""
    groups = compute.view(layout.pipeline, layout.data, layout.tensor).mean(dim=2)
    stages, metrics = groups.mean(dim=1), {}
    if layout.data > 1:
        lags = (groups - stages[:, None]).flatten()
        metrics["ranks/lag_s"] = lags.max().item()
        metrics["ranks/slowest"] = int(lags.argmax()) * layout.tensor
    if layout.pipeline > 1:
        metrics["stages/lag_s"] = (stages.max() - stages.mean()).item()
        metrics["stages/slowest"] = int(stages.argmax())
    return metrics


def _peak_flops(config: Config) -> float | None:
    given = config.cluster.device
    device = given if isinstance(given, DeviceFigures) else recognise(torch.cuda.get_device_name())
    return 1e12 * device.tflops if device else None
