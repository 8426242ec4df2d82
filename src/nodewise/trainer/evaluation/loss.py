"""The mean negative log-likelihood per target token of the validation data."""

import itertools

import torch
import torch.distributed as dist

from nodewise.data.samples import Samples
from nodewise.trainer.model.interface import Model
from nodewise.trainer.packing import Pack, pack, round_up


def validation_loss(model: Model, samples: Samples, limit: int) -> float | None:
    """None for prompts that have no reference."""
    mine = range(model.data_rank, min(limit, len(samples)), model.layout.data)
    totals = torch.zeros(2, dtype=torch.float64, device=model.device)
    for numbers in itertools.batched(mine, model.layout.micro_batch_size):
        group = [samples[number] for number in numbers]
        size = round_up(sum(len(sample.inputs) for sample in group), model.token_multiple)
        log_probs = _log_probs(model, pack(group, size).to(model.device))
        if log_probs is not None and model.is_reporting_rank:
            totals[0] -= log_probs.sum(dtype=torch.float64)
            totals[1] += len(log_probs)
    dist.all_reduce(totals)
    return float(totals[0] / totals[1]) if totals[1] else None


def _log_probs(model: Model, batch: Pack) -> torch.Tensor | None:
    return model.infer(
        batch, lambda head, hidden: head.log_probs(batch.at_targets(hidden), batch.targets)
    )
