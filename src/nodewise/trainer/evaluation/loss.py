"""The mean negative log-likelihood per target token of the validation data."""

import hashlib
import itertools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from nodewise.data.samples import IGNORE, Sample, Samples
from nodewise.trainer.model.interface import Model
from nodewise.trainer.packing import Pack, pack, round_up


def validation_loss(model: Model, samples: Samples, limit: int) -> float | None:
    return mean_loss(sample_losses(model, samples, limit))


def sample_losses(model: Model, samples: Samples, limit: int) -> torch.Tensor:
    """A row for each sample, the same on every rank: its summed loss, and its target count."""
    count = min(limit, len(samples))
    mine = range(model.data_rank, count, model.layout.data)
    totals = torch.zeros(count, 2, dtype=torch.float64, device=model.device)
    for numbers in itertools.batched(mine, model.layout.micro_batch_size):
        group = [samples[number] for number in numbers]
        size = round_up(sum(len(sample.inputs) for sample in group), model.token_multiple)
        log_probs = _log_probs(model, pack(group, size).to(model.device))
        if log_probs is not None and model.is_reporting_rank:
            parts = log_probs.split([len(_targets(sample)) for sample in group])
            for number, part in zip(numbers, parts, strict=True):
                totals[number, 0] -= part.sum(dtype=torch.float64)
                totals[number, 1] += len(part)
    dist.all_reduce(totals)
    return totals.cpu()


def mean_loss(totals: torch.Tensor) -> float | None:
    """None for prompts that have no reference."""
    loss, tokens = totals.sum(dim=0).tolist()
    return loss / tokens if tokens else None


def loss_rows(totals: torch.Tensor, samples: Samples) -> list[dict[str, Any]]:
    """`targets` is a hash, which shows whether two runs were scored on the same tokens."""
    return [
        {
            "loss": loss / tokens if tokens else None,
            "tokens": int(tokens),
            "targets": hashlib.sha256(_targets(samples[number]).tobytes()).hexdigest()[:16],
        }
        for number, (loss, tokens) in enumerate(totals.tolist())
    ]


def _targets(sample: Sample) -> NDArray[np.int64]:
    return sample.targets[sample.targets != IGNORE]


def _log_probs(model: Model, batch: Pack) -> torch.Tensor | None:
    return model.infer(
        batch, lambda head, hidden: head.log_probs(batch.at_targets(hidden), batch.targets)
    )
