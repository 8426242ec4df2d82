"""What a set of rollouts shows, as metrics and as rows to read."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any

from nodewise.core.specs.run import RewardSpec
from nodewise.data.images.display import with_counted_tokens
from nodewise.data.rewards.scorer import Score
from nodewise.data.samples import Question
from nodewise.data.tools.columns import OFFERED
from nodewise.data.tools.runner import BAD_CALL, FAILED
from nodewise.trainer.rollout.groups import Group, Rollout
from nodewise.trainer.rollout.interface import Answer


def first_grader(rewards: Sequence[RewardSpec]) -> int | None:
    """The reward that says which answers are right."""
    return next((number for number, reward in enumerate(rewards) if reward.is_grader), None)


def grading(rollouts: Sequence[Rollout], grader: int) -> dict[str, float]:
    scores = [rollout.scores[grader] for rollout in rollouts]
    return {
        "lenient_accuracy": fmean(score.value for score in scores),
        "strict_accuracy": fmean(bool(score.value and score.marked) for score in scores),
        "unparsed_share": fmean(score.parsed is False for score in scores),
    }


def mean_reward(rollouts: Sequence[Rollout]) -> float | None:
    scored = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    return fmean(scored) if scored else None


def error_share(rollouts: Sequence[Rollout]) -> float:
    return fmean(any(score.error for score in rollout.scores) for rollout in rollouts)


def tool_use(groups: Sequence[Group]) -> dict[str, float]:
    """Empty unless the run has tools."""
    if not groups or OFFERED not in groups[0].question.columns:
        return {}
    answers = [rollout.answer for group in groups for rollout in group.rollouts]
    errors = [call["error"] for answer in answers for call in answer.calls]
    return {
        "tool_calls": len(errors) / len(answers),
        "tool_use_share": fmean(bool(answer.exchanges) for answer in answers),
        "bad_call_share": errors.count(BAD_CALL) / (len(errors) or 1),
        "failed_call_share": errors.count(FAILED) / (len(errors) or 1),
    }


def has_signal(group: Group) -> bool:
    """Sums of weighted scores that differ only by rounding are equal."""
    rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
    return bool(rewards) and max(rewards) - min(rewards) > 1e-12 * max(map(abs, rewards))


def length_metrics(answers: Sequence[Answer]) -> dict[str, float]:
    lengths = [len(answer.tokens) for answer in answers]
    return {
        "rollout/length": fmean(lengths),
        "rollout/max_length": max(lengths),
        "rollout/truncated_share": fmean(answer.truncated for answer in answers),
    }


def step_metrics(groups: Sequence[Group], rewards: Sequence[RewardSpec]) -> dict[str, Any]:
    if not groups:
        return {}
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    drawn = sum(rollout.answer.drawn for rollout in rollouts)
    metrics = {
        "reward/mean": mean_reward(rollouts),
        "reward/std": pstdev([r.reward for r in rollouts if r.reward is not None] or [0]),
        "reward/zero_variance_share": 1 - fmean(map(has_signal, groups)),
        "reward/error_share": error_share(rollouts),
        "rollout/entropy": sum(r.answer.summed_entropy for r in rollouts) / drawn,
        "rollout/prompt_length": fmean(len(group.question.prompt) for group in groups),
        **length_metrics([rollout.answer for rollout in rollouts]),
        "rollout/identical_share": fmean(len({r.text for r in g.rollouts}) == 1 for g in groups),
    }
    metrics |= {f"rollout/{name}": value for name, value in tool_use(groups).items()}
    for number, reward in enumerate(rewards):
        values = [r.scores[number].value for r in rollouts if not r.scores[number].error]
        metrics[f"reward/{reward.name}/mean"] = fmean(values) if values else None
    if (grader := first_grader(rewards)) is not None:
        metrics |= {f"reward/{name}": share for name, share in grading(rollouts, grader).items()}
    return metrics


def _shown(question: Question, decode: Callable[[list[int]], str]) -> str:
    text = decode(question.prompt)
    return with_counted_tokens(text) if question.images else text


def rows(
    groups: Sequence[Group], rewards: Sequence[RewardSpec], decode: Callable[[list[int]], str]
) -> Iterator[dict[str, Any]]:
    grader = first_grader(rewards)
    for question, rollouts, _ in groups:
        for rollout in rollouts:
            errors = [score.error for score in rollout.scores if score.error]
            yield {
                "prompt": _shown(question, decode),
                "reference": question.columns.get("ground_truth"),
                "completion": rollout.text,
                **({} if grader is None else {"correct": _verdict(rollout.scores[grader])}),
                **({"reward": rollout.reward} if any(r.weight for r in rewards) else {}),
                **({"error": errors[0]} if errors else {}),
            }


def _verdict(score: Score) -> bool | None:
    return None if score.error else bool(score.value)
