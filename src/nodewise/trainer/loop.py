"""The training loop: steps, validation, metrics and checkpoints, from wherever the run stands."""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from nodewise.cluster.agent import mailbox
from nodewise.core.specs.tasks import TrainTask
from nodewise.core.storage.files import append_line, last_lines
from nodewise.core.storage.run_folder import RunFolder, format_main_metric
from nodewise.data.rewards.zero_advantage import SILENT_STEPS, missing_signal
from nodewise.errors import Diverged
from nodewise.trainer.checkpointing.saving import Saver, load_optimizer
from nodewise.trainer.step import Metrics, Trainer

log = logging.getLogger(__name__)


class Method(NamedTuple):
    """Where a step's batches come from and what their loss is; and how to validate."""

    step: Callable[[int], Metrics]
    validate: Callable[[], Metrics]


def train(trainer: Trainer, method: Method, task: TrainTask) -> bool:
    """The model holds the weights of step `task.done`. False if it was asked to stop early."""
    model, config, folder = trainer.model, task.run.config, RunFolder(task.run.folder)
    if task.done:
        load_optimizer(model, trainer.optimizer, folder.checkpoints, task.done)
    saver = Saver(model, trainer.optimizer, folder.checkpoints, config.train.keep_checkpoints)
    steps = task.remaining
    for step in steps:
        metrics = {"step": step, "train/lr": trainer.optimizer.lr, **method.step(step)}
        trainer.optimizer.advance()
        if not math.isfinite(metrics["train/loss"] + metrics["train/grad_norm"]):
            saver.close()
            raise Diverged(
                f"step {step} gave a loss of {metrics['train/loss']} and a gradient norm of"
                f" {metrics['train/grad_norm']}. Earlier checkpoints are kept. Lower train.lr"
                f" (now {config.train.lr:g}), or set train.warmup_steps."
            )
        saver.prune()
        stops = step < task.steps and _is_asked_to_save(model.device)
        if config.eval.every and step % config.eval.every == 0:
            started = time.perf_counter()
            with trainer.optimizer.settled():
                metrics |= {f"eval/{name}": value for name, value in method.validate().items()}
            metrics["timing_s/testing"] = time.perf_counter() - started
        is_due = stops or step % config.train.save_every == 0
        saves = task.purpose == "run" if step == steps[-1] else is_due and task.purpose != "timing"
        if saves:
            started = time.perf_counter()
            saver.snapshot(step)
            metrics["timing_s/save_checkpoint"] = time.perf_counter() - started
        # The line goes first: a resumed run never writes a step at or before its checkpoint.
        _record(folder, metrics, task.steps)
        if saves:
            saver.write(step)
        saver.check()
        if stops:
            break
    saver.wait()
    if step == steps[-1]:
        saver.prune()
    saver.close()
    trainer.optimizer.finish()
    return not stops


def _is_asked_to_save(device: torch.device) -> bool:
    """The request reaches the nodes at different times, so the ranks must agree on it."""
    if dist.get_world_size() == 1:
        return mailbox.is_asked_to_save()
    votes = torch.tensor(int(mailbox.is_asked_to_save()), device=device)
    dist.all_reduce(votes)
    return bool(votes)


def _record(folder: RunFolder, metrics: Metrics, total: int) -> None:
    if dist.get_rank() == 0:
        append_line(folder.metrics, metrics | {"time": round(time.time(), 3)})
        shown = (metrics[key] for key in ("train/grad_norm", "perf/tokens_per_s"))
        text = "step %d/%d  %s  grad norm %.3f  %.0f tok/s"
        log.info(text, metrics["step"], total, format_main_metric(metrics), *shown)
        if metrics["step"] % SILENT_STEPS == 0 and (
            why := missing_signal(last_lines(folder.metrics))
        ):
            log.warning("Warning: %s.", why)
