"""On policy: the student's own answers, as samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nodewise.core.specs.run import RunSpec
from nodewise.data.samples import IGNORE, Question, Sample
from nodewise.trainer.model.interface import Model
from nodewise.trainer.packing import balance
from nodewise.trainer.rollout.batch_scoring import merged_over_ranks
from nodewise.trainer.rollout.build import generator_for
from nodewise.trainer.rollout.groups import open_groups
from nodewise.trainer.rollout.interface import Answer, Request
from nodewise.trainer.rollout.statistics import length_metrics
from nodewise.trainer.trainer import Metrics


class Answered(NamedTuple):
    samples: list[Sample]
    metrics: Metrics


class Answerer:
    def __init__(self, model: Model, run: RunSpec, vocabulary: int) -> None:
        """The teacher can read only ids below `vocabulary`."""
        assert run.config.sampling
        self._model, self._vocabulary, self._sampling = model, vocabulary, run.config.sampling
        self._generator = generator_for(model, run, self._sampling.rollout_batch_size)

    def answer(self, questions: Sequence[Question], seed: str) -> Answered:
        """Every rank gets all samples. They follow from the seed, at any layout."""
        model, most = self._model, self._sampling.max_new_tokens
        groups = open_groups(questions, 1, seed)
        mine = balance([len(q.prompt) for q in questions], model.layout.copies)[model.copy_number]
        requests = [Request(questions[n].prompt, most, groups[n].seeds[0]) for n in mine]
        own = {mine[number]: answer for number, answer in self._generator.generate(requests)}
        found = merged_over_ranks(own if model.reports_answers else {})
        answers = [found[number] for number in range(len(questions))]
        return Answered(list(map(self._sample, questions, answers)), length_metrics(answers))

    def _sample(self, question: Question, answer: Answer) -> Sample:
        """It ends with the first token that the teacher lacks, as the last is never an input."""
        unknown = np.flatnonzero(answer.tokens >= self._vocabulary)
        tokens = answer.tokens[: unknown[0] + 1] if len(unknown) else answer.tokens
        ids = np.concatenate([question.prompt, tokens]).astype(np.int64)
        targets = ids[1:].copy()
        targets[: len(question.prompt) - 1] = IGNORE
        return Sample(ids[:-1], targets)
