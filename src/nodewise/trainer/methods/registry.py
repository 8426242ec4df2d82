"""Each `train.method`, as what the training loop needs of it."""

import contextlib
from collections.abc import Iterator

from nodewise.core.specs.tasks import TrainTask
from nodewise.core.storage.run_folder import RunFolder
from nodewise.data.sampler import Order
from nodewise.data.samples import Question, Sample, Samples
from nodewise.models.checkpoints import folders
from nodewise.trainer.evaluation.evaluate import evaluate
from nodewise.trainer.evaluation.loss import validation_loss
from nodewise.trainer.loop import Method
from nodewise.trainer.methods.grpo.steps import Grpo
from nodewise.trainer.methods.reference import Reference
from nodewise.trainer.methods.supervised import Supervised
from nodewise.trainer.rollout.build import collecting, generator_for
from nodewise.trainer.step import Metrics, Trainer


@contextlib.contextmanager
def method_of(trainer: Trainer, task: TrainTask) -> Iterator[Method]:
    run, config, model = task.run, task.run.config, trainer.model
    samples = Samples(run.train_data.entry)
    order = Order(samples.summary.source_samples, config.seed, run.train_data.weights)

    def numbers(step: int, refill: int = 0) -> list[int]:
        return order.samples(step, config.train.global_batch_size, refill)

    def samples_of(step: int) -> list[Sample]:
        return [samples[number] for number in numbers(step)]

    def questions_of(step: int, refill: int) -> list[Question]:
        return [samples.question(number) for number in numbers(step, refill)]

    def loss_only() -> Metrics:
        valid = Samples(run.valid_data.entry)
        return {"loss": validation_loss(model, valid, config.eval.max_samples)}

    if config.train.method != "grpo":
        yield Method(Supervised(trainer, samples_of, task.remaining).step, loss_only)
        return
    reference = None
    if config.grpo.kl_coef:
        base = folders.weights_of(run.model.entry) if task.done else None
        reference = Reference(model, base, config.grpo.offload_reference)
    generator = generator_for(model, run, config.grpo.rollout_batch_size)
    with collecting(model, run, run.rewards) as collector:
        completions = RunFolder(run.folder).completions
        steps = Grpo(trainer, generator, collector, questions_of, reference, completions)
        yield Method(steps.step, lambda: evaluate(model, run).metrics)
