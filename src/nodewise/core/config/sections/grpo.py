"""The `grpo` keys."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    model_validator,
)

from nodewise.core.config.fields import Lines, Section, bookkeeping, layout, result


class Grpo(Section):
    group_size: int = result(8, "Answers sampled for each prompt.")
    max_new_tokens: int = result(256, "The longest answer.", ge=1)
    temperature: float = result(1.0, "Of sampling, and of the probabilities in the loss.", gt=0)
    top_k: int = result(0, "Sample among this many likeliest tokens; 0 for all.", ge=0)
    top_p: float = result(1.0, "Sample among the likeliest tokens with this mass.", gt=0, le=1)
    repetition_penalty: float = result(1.0, "On tokens of the prompt and the answer so far.", gt=0)
    stop_ids: list[NonNegativeInt] = result(
        [], "Token ids that end an answer, besides the model's."
    )
    rewards: Annotated[Lines, Field(min_length=1)] = result(
        ["gsm8k"], "`gsm8k`, `math`, `match`, `format`, or `file.py:function`."
    )
    reward_weights: list[float] | None = result(None, "One for each reward. Default: 1 each.")
    reward_timeout: float = bookkeeping(10.0, "Seconds that scoring one answer may take.", gt=0)
    reward_workers: int = layout(2, "Scoring processes of each data parallel replica.", ge=1)
    mini_batch_size: int | None = result(
        None, "Prompts in each update of a step. Default: all, in one update.", ge=1
    )
    scale_advantages: bool = result(True, "Divide advantages by their group's deviation.")
    loss_average: Literal["token", "sequence", "constant"] = result(
        "token", "Divide by all tokens, by each answer's own, or by `max_new_tokens`."
    )
    ratio: Literal["token", "sequence"] = result("token", "What has a probability ratio to clip.")
    clip_low: float = result(0.2, "The ratio is clipped below at 1 minus this.", gt=0, le=1)
    clip_high: float | None = result(None, "And above at 1 plus this. Default: `clip_low`.", gt=0)
    kl_coef: float = result(0.0, "The weight of the KL loss against the base model.", ge=0)
    kl_type: Literal["low_var_kl", "k3", "kl", "abs", "mse"] = result(
        "low_var_kl", "Its estimator."
    )
    offload_reference: bool = layout(False, "Keep the base model in host memory between uses.")
    drop_uniform_groups: bool = result(False, "Leave groups of equal rewards out of the loss.")
    refill_rounds: int = result(0, "Most rounds of new prompts to replace dropped groups.", ge=0)
    drop_truncated: bool = result(False, "Leave answers that were cut off out of the loss.")
    importance_correction: Literal["none", "token", "sequence"] = result(
        "none", "Weigh the loss by the trainer's probability over the sampler's."
    )
    importance_cap: float = result(2.0, "The largest such weight.", ge=1)
    rollout_batch_size: int = layout(
        256, "Most answers that a replica generates at once; fewer if memory is short.", ge=1
    )
    log_every: int = bookkeeping(10, "Steps between logged sample answers; 0 for none.", ge=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_size < 2:
            raise ValueError(
                f"grpo.group_size is {self.group_size}, but an answer is judged against the others"
                " to its prompt, so there must be at least 2; try 8"
            )
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise ValueError(
                f"grpo.reward_weights must list {len(self.rewards)} number(s), one for each of"
                " grpo.rewards"
            )
        if self.refill_rounds and not self.drop_uniform_groups:
            raise ValueError("grpo.refill_rounds needs grpo.drop_uniform_groups: true")
        return self
