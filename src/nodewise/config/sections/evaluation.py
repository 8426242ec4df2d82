"""The `eval` keys."""

from nodewise.config.fields import Section, bookkeeping, layout, result


class Eval(Section):
    max_samples: int = result(200, "How many validation samples to use, from the first.", ge=1)
    max_new_tokens: int | None = result(
        None, "The longest answer; 0 skips accuracy. Default: 256, or in GRPO its own.", ge=0
    )
    pass_k: int = result(4, "In GRPO, answers sampled for each prompt's pass@k; 0 skips it.", ge=0)
    batch_size: int = layout(256, "As `grpo.rollout_batch_size`, for evaluation.", ge=1)
    every: int = bookkeeping(100, "Steps between validations; 0 for none.", ge=0)
