"""The mean negative log-likelihood per target token of the validation data."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from nodewise.cluster.agent import mailbox
from nodewise.data.samples import IGNORE, Sample, Samples
from nodewise.trainer.model.interface import Model
from nodewise.trainer.packing import Pack, pack


class Losses(NamedTuple):
    # None for prompts that have no reference.
    mean: float | None
    # Each sample's, summed over its targets.
    sums: list[float]


def validation_loss(model: Model, samples: Samples, limit: int) -> float | None:
    return validation_losses(model, samples, limit).mean


def validation_losses(model: Model, samples: Samples, limit: int) -> Losses:
    """The same on every rank."""
    count = min(limit, len(samples))
    mine = range(model.data_rank, count, model.layout.data)
    # The mean has sums of its own, as another order of adding would change its last digit.
    totals, sums = (torch.zeros(n, dtype=torch.float64, device=model.device) for n in (2, count))
    with model.in_step():
        for numbers in itertools.batched(mine, model.layout.micro_batch_size):
            group = [samples[number] for number in numbers]
            size = model.padded_length(sum(len(sample.inputs) for sample in group))
            log_probs = _log_probs(model, pack(group, size).to(model.device))
            if log_probs is not None and model.is_reporting_rank:
                totals[0] -= log_probs.sum(dtype=torch.float64)
                totals[1] += len(log_probs)
                parts = log_probs.split([len(_targets(sample)) for sample in group])
                for number, part in zip(numbers, parts, strict=True):
                    sums[number] -= part.sum(dtype=torch.float64)
    dist.all_reduce(totals)
    dist.all_reduce(sums)
    return Losses(float(totals[0] / totals[1]) if totals[1] else None, sums.tolist())


def loss_rows(losses: Losses, samples: Samples) -> Iterator[dict[str, Any]]:
    for number, total in enumerate(losses.sums):
        mailbox.report_progress()
        facts = target_facts(samples[number])
        yield {"loss": total / facts["tokens"] if facts["tokens"] else None, **facts}


def target_facts(*samples: Sample) -> dict[str, Any]:
    """`targets` is a hash, which shows whether two runs were scored on the same tokens."""
    targets = np.concatenate([_targets(sample) for sample in samples])
    return {"tokens": len(targets), "targets": hashlib.sha256(targets.tobytes()).hexdigest()[:16]}


def perplexity(loss: float) -> float:
    """The cap on the loss keeps the result from overflowing."""
    return math.exp(min(loss, 700))


def _targets(sample: Sample) -> NDArray[np.int64]:
    return sample.targets[sample.targets != IGNORE]


def _log_probs(model: Model, batch: Pack) -> torch.Tensor | None:
    return model.infer_targets(batch, lambda head, hidden: head.log_probs(hidden, batch.targets))
