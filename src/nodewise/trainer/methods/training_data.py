"""The rows that each step of a run takes, the same on every rank."""

from nodewise.core.specs.run import RunSpec
from nodewise.data.sampler import Order
from nodewise.data.samples import Question, Sample, Samples


class TrainingData:
    def __init__(self, run: RunSpec) -> None:
        self._samples = Samples(run.train_data.entry)
        counts = self._samples.summary.source_samples
        self._order = Order(counts, run.config.seed, run.train_data.weights)
        self._rows = run.config.train.global_batch_size

    def samples(self, step: int) -> list[Sample]:
        return [self._samples[number] for number in self._order.samples(step, self._rows)]

    def questions(self, step: int, refill: int = 0) -> list[Question]:
        """Each `refill` gives the step other prompts."""
        return [self._samples.question(n) for n in self._order.samples(step, self._rows, refill)]
