"""Evaluates the model that the ranks hold."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch.distributed as dist

from nodewise.core.specs.run import RewardSpec, RunSpec
from nodewise.core.storage.files import write_json, write_lines
from nodewise.data.rewards.graders import references_in
from nodewise.data.samples import Question, Samples
from nodewise.trainer.evaluation.loss import loss_rows, perplexity, validation_losses
from nodewise.trainer.model.interface import Model
from nodewise.trainer.rollout import statistics
from nodewise.trainer.rollout.build import collecting, generator_for
from nodewise.trainer.rollout.collect import Collector
from nodewise.trainer.rollout.groups import Group

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    # Each prompt with its greedy answer.
    rows: list[dict[str, Any]]
    # Each sample's loss, by which two runs are compared on the same samples.
    losses: Sequence[dict[str, Any]] = ()

    def write(self, target: Path) -> None:
        if dist.get_rank() == 0:
            if self.rows:
                write_lines(target.with_suffix(".samples.jsonl"), self.rows)
            if self.losses:
                write_lines(target.with_suffix(".losses.jsonl"), list(self.losses))
            log.info("%s: %s", target.stem, self.metrics)
            write_json(target, self.metrics)


def evaluate(model: Model, run: RunSpec) -> Evaluation:
    samples, limit = Samples.of(run.valid_data), run.config.eval.max_samples
    measured = validation_losses(model, samples, limit)
    loss = measured.mean
    # They take a reading of every sample, and only rank 0 writes them.
    losses = [] if loss is None or dist.get_rank() else list(loss_rows(measured, samples))
    metrics = {
        "loss": loss,
        "perplexity": None if loss is None else perplexity(loss),
        "accuracy": None,
        "samples": min(limit, len(samples)),
    }
    if not run.config.eval_tokens or not (questions := samples.questions(limit)):
        return Evaluation(metrics, [], losses)
    found = _answer(model, run, questions)
    return Evaluation(metrics | found.metrics, found.rows, losses)


def _answer(model: Model, run: RunSpec, questions: list[Question]) -> Evaluation:
    config, rewards = run.config, list(run.rewards)
    has_references = all(references_in(q.columns.get("ground_truth"), "match") for q in questions)
    if statistics.first_grader(rewards) is None and has_references:
        rewards.append(RewardSpec(name="match", weight=0))
    grader, k = statistics.first_grader(rewards), config.eval.pass_k
    with collecting(model, run, rewards) as collector:

        def ask(each: int, greedy: bool, asked: Sequence[int]) -> list[Group]:
            generator = generator_for(model, run, config.eval.batch_size, greedy)
            seed = f"{config.seed} evaluation"
            with collector.scorer.only(asked):
                return collector.collect(
                    generator, questions, each, config.eval_tokens, seed
                ).groups

        groups = ask(1, True, collector.scorer.singly)
        if collector.scorer.batched and config.rollouts:
            others = ask(config.rollouts.group_size - 1, False, [])
            groups = _scored_among(others, groups, collector, config.train.global_batch_size)
        rollouts = [group.rollouts[0] for group in groups]
        metrics: dict[str, Any] = {
            "unfinished_share": fmean(rollout.answer.truncated for rollout in rollouts),
            "error_share": statistics.error_share(rollouts),
            **statistics.tool_use(groups),
        }
        if grader is not None:
            metrics |= statistics.grading(rollouts, grader)
            metrics["accuracy"] = metrics.pop("lenient_accuracy")
            # A grader that was down has measured nothing, which is not an accuracy of 0.
            if all(rollout.scores[grader].error for rollout in rollouts):
                metrics |= dict.fromkeys(("accuracy", "strict_accuracy"))
        if run.rewards:
            metrics["reward"] = statistics.mean_reward(rollouts)
        if run.rewards and grader is not None and k:
            right = [[r.scores[grader].value for r in g.rollouts] for g in ask(k, False, [grader])]
            metrics |= {"pass@1": fmean(map(fmean, right)), f"pass@{k}": fmean(map(max, right))}
        return Evaluation(metrics, list(statistics.rows(groups, rewards, collector.decode)))


def _scored_among(
    sampled: list[Group], greedy: list[Group], collector: Collector, prompts: int
) -> list[Group]:
    """A reward that takes a batch gets whole groups, as in training. A greedy answer leads each."""
    pairs = zip(greedy, sampled, strict=True)
    whole = [own._replace(rollouts=own.rollouts + others.rollouts) for own, others in pairs]
    return [g._replace(rollouts=g.rollouts[:1]) for g in collector.score_batches(whole, prompts)]
