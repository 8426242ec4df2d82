"""nodewise's trainer at its defaults, on random weights made in place of a checkpoint."""

import functools
import os
import statistics

import numpy as np
import torch

from benchmarks.workloads import NO_TARGET, WARM_UP_STEPS, Measurement, Row, Workload
from nodewise.config.schema import Config
from nodewise.data.samples import IGNORE, Sample
from nodewise.models.architecture import read_architecture
from nodewise.models.layout import layout_of
from nodewise.training import runtime
from nodewise.training.batches import Batch, make_batch, prefetched
from nodewise.training.model import Model
from nodewise.training.trainer import Trainer


def nodewise(work: Workload, cuda_graphs: bool = True) -> Measurement:
    sizes = {"global_batch_size": len(work.steps[0]), "micro_batch_size": work.micro_batch_size}
    sizes["cuda_graphs"] = cuda_graphs
    config = Config.model_validate({"model": {"path": "-"}, "data": {"train": "-"}, "train": sizes})
    architecture = read_architecture(work.model / "config.json")
    layout, device = layout_of(config, architecture), runtime.claim_device("cuda")
    steps = [[_sample(row) for row in step] for step in work.steps]
    with runtime.alone(device):
        runtime.arrange(layout)
        model = Model(architecture, layout, torch.bfloat16, device)
        for weight in model.chunks[0].parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=architecture.initializer_range)
        trainer = Trainer(model, config, len(steps))

        def batch_of(step: int) -> Batch:
            return make_batch(steps[step % len(steps)], layout, 0, trainer.token_multiple)

        next_batch = functools.partial(next, prefetched(batch_of, range(len(steps) + 1)))
        metrics = [trainer.step(next_batch) for _ in steps][WARM_UP_STEPS:]
        if os.environ.get("PROFILE"):
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CUDA]
            ) as profile:
                trainer.step(next_batch)
            _print_kernels(profile)

    def median(key: str) -> float:
        return statistics.median(step[key] or 0 for step in metrics)

    memory = metrics[-1]["perf/max_memory_allocated_gb"]
    return Measurement(median("perf/tokens_per_s"), memory, f"{median('perf/mfu'):.1%} MFU")


def _sample(row: Row) -> Sample:
    ids, labels = map(np.array, row)
    return Sample(ids[:-1], np.where(labels[1:] == NO_TARGET, IGNORE, labels[1:]))


def _print_kernels(profile: torch.profiler.profile) -> None:
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    total = sum(kernel.device_time_total for kernel in kernels)
    print(f"{total / 1000:.0f} ms of kernels in a step")
    for kernel in kernels[:22]:
        print(f"{kernel.device_time_total / total:6.1%} {kernel.count:5d}  {kernel.key[:90]}")
