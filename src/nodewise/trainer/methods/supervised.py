"""The steps of pretraining and SFT: given samples, and the likelihood of their targets."""

import time
from collections.abc import Callable, Iterable, Sequence

from nodewise.data.samples import Sample
from nodewise.models.flops import step_flops
from nodewise.trainer.batches import prefetched
from nodewise.trainer.packing import Pack
from nodewise.trainer.step import Loss, Metrics, Trainer


class Supervised:
    def __init__(
        self, trainer: Trainer, samples_of: Callable[[int], Sequence[Sample]], steps: Iterable[int]
    ) -> None:
        self._trainer = trainer
        self._batches = prefetched(lambda step: trainer.batch(samples_of(step)), steps)

    def step(self, _: int) -> Metrics:
        trainer, model, started = self._trainer, self._trainer.model, time.perf_counter()
        with trainer.clock.phase("data"):
            batch = next(self._batches)
            packs = [pack.to(model.device) for pack in batch.packs]
        loss, norm = trainer.update(packs, likelihood_loss(packs, batch.targets))
        trained = trainer.config.train.last_layers
        flops = step_flops(model.architecture, batch.lengths, batch.targets, trained)
        return trainer.measure(started, sum(batch.lengths), flops, loss, norm)


def likelihood_loss(packs: list[Pack], targets: int) -> Loss:
    """The mean over the `targets` tokens of all ranks."""
    scale = 1 / max(1, targets)
    return lambda number, head, hidden: head.loss(hidden, packs[number].targets, scale)
