"""The training loop: steps, validation, metrics and checkpoints, from wherever the run stands."""

import functools
import logging
import math
import time

import torch.distributed as dist

from nodewise.data.samples import Samples, step_samples
from nodewise.errors import NodewiseError
from nodewise.evaluation.loss import validation_loss
from nodewise.specs import TrainTask
from nodewise.storage.files import append_line
from nodewise.storage.run_folder import RunFolder
from nodewise.training.batches import Batch, make_batch, prefetched
from nodewise.training.model import Model
from nodewise.training.saving import Saver, load_optimizer
from nodewise.training.trainer import Metrics, Trainer

log = logging.getLogger(__name__)


def train(model: Model, task: TrainTask) -> None:
    """`model` holds the weights of step `task.done`."""
    config, folder = task.run.config, RunFolder(task.run.folder)
    samples, valid = Samples(task.run.train_data.entry), Samples(task.run.valid_data.entry)
    trainer = Trainer(model, config, task.steps)
    if task.done:
        load_optimizer(model, trainer.optimizer, folder.checkpoints, task.done)
    saver = Saver(model, trainer.optimizer, folder.checkpoints, config.train.keep_checkpoints)

    def batch_of(step: int) -> Batch:
        numbers = step_samples(step, config.train.global_batch_size, len(samples), config.seed)
        chosen = [samples[number] for number in numbers]
        return make_batch(
            chosen, model.layout, model.data_rank, trainer.token_multiple, config.train.packing
        )

    steps = range(task.done + 1, (task.stop_after or task.steps) + 1)
    next_batch = functools.partial(next, prefetched(batch_of, steps))
    for step in steps:
        metrics = {"step": step, **trainer.step(next_batch)}
        if not math.isfinite(metrics["train/loss"] + metrics["train/grad_norm"]):
            saver.close()
            raise NodewiseError(
                f"step {step} gave a loss of {metrics['train/loss']} and a gradient norm of"
                f" {metrics['train/grad_norm']}. Earlier checkpoints are kept. Lower train.lr"
                f" (now {config.train.lr:g}), or set train.warmup_steps."
            )
        if config.eval.every and step % config.eval.every == 0:
            started = time.perf_counter()
            with trainer.optimizer.settled():
                metrics["eval/loss"] = validation_loss(model, valid, config.eval.max_samples)
            metrics["timing_s/testing"] = time.perf_counter() - started
        saves = task.purpose == "run" and (step % config.train.save_every == 0 or step == steps[-1])
        if saves:
            started = time.perf_counter()
            saver.snapshot(step)
            metrics["timing_s/save_checkpoint"] = time.perf_counter() - started
        # The line goes first: a resumed run never writes a step at or before its checkpoint.
        _record(folder, metrics, task.steps)
        if saves:
            saver.write(step)
        saver.check()
    saver.close()
    trainer.optimizer.finish()


def _record(folder: RunFolder, metrics: Metrics, total: int) -> None:
    if dist.get_rank() == 0:
        append_line(folder.metrics, metrics | {"time": round(time.time(), 3)})
        shown = (metrics[key] for key in ("train/loss", "train/grad_norm", "perf/tokens_per_s"))
        log.info(
            "step %d/%d  loss %.4f  grad norm %.3f  %.0f tok/s", metrics["step"], total, *shown
        )
