"""The loss, margin and accuracy of the validation pairs."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from nodewise.cluster.agent import mailbox
from nodewise.core.config.methods.dpo import settings_of
from nodewise.core.specs.run import RunSpec
from nodewise.data.samples import Pair, Samples
from nodewise.data.summary import read_summary
from nodewise.trainer.evaluation.evaluate import Evaluation
from nodewise.trainer.evaluation.loss import perplexity, target_facts
from nodewise.trainer.methods.dpo.loss import score
from nodewise.trainer.methods.dpo.reference import answer_sums
from nodewise.trainer.model.interface import Model


def validation_pairs(run: RunSpec) -> NDArray[np.int64]:
    return np.arange(min(run.config.eval.max_samples, read_summary(run.valid_data.entry).samples))


def evaluate_pairs(
    model: Model, run: RunSpec, reference: Tensor | None, is_base: bool = False
) -> Evaluation:
    samples, numbers = Samples.of(run.valid_data), validation_pairs(run).tolist()
    reference = None if reference is None else reference[: len(numbers)]
    # The base is the reference. Another pass, at another layout, would add only its rounding.
    is_known = is_base and reference is not None
    sums = reference if is_known else answer_sums(model, samples.pair, numbers)
    assert sums is not None
    sizes = list(map(samples.pair_size, numbers))
    counts = torch.tensor([(size.chosen_targets, size.rejected_targets) for size in sizes])
    scores = score(settings_of(run.config), sums, counts, reference)._asdict()
    chosen_loss = float(-sums[:, 0].sum() / counts[:, 0].sum())
    metrics = {name: float(values.mean()) for name, values in scores.items()}
    metrics |= {"perplexity": perplexity(chosen_loss), "samples": len(numbers)}
    # They take a reading of every pair, and only rank 0 writes them.
    rows = [
        {name: float(values[n]) for name, values in scores.items()} | _facts(samples.pair(n))
        for n in (() if dist.get_rank() else numbers)
    ]
    return Evaluation(metrics, [], rows)


def _facts(pair: Pair) -> dict[str, Any]:
    mailbox.report_progress()
    return target_facts(pair.chosen, pair.rejected)
