"""Says, from a run's step metrics, when and why its rewards teach nothing."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

SILENT_STEPS = 10


def missing_signal(steps: Sequence[Mapping[str, Any]]) -> str | None:
    last = steps[-SILENT_STEPS:]
    if sum(step.get("reward/zero_variance_share") == 1 for step in last) < SILENT_STEPS:
        return None

    def mean(key: str) -> float:
        return statistics.fmean(step.get(key) or 0 for step in last)

    if mean("reward/error_share") > 0.5:
        cause = "Most answers could not be scored; the training log has the errors"
    elif mean("reward/lenient_accuracy") > 0.9:
        cause = "Nearly every answer is right already. Use harder prompts"
    elif mean("rollout/truncated_share") > 0.5:
        cause = "Most answers are cut off. Raise grpo.max_new_tokens"
    elif mean("rollout/identical_share") > 0.5:
        cause = "A group's answers are all the same. Raise grpo.temperature, top_k or top_p"
    elif mean("reward/unparsed_share") > 0.5:
        cause = "The grader finds no answer in most texts. Say in the prompt what form to give it"
    else:
        cause = "The reward tells no answer from another. Check it, or use easier prompts"
    return (
        f"for {SILENT_STEPS} steps no group's rewards have differed, so nothing is being learned."
        f" {cause}"
    )
