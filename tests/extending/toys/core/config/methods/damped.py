"""A toy method: SFT in which a token's loss is weighed by a power of its probability."""

from nodewise.core.config.fields import Section, result
from nodewise.core.config.methods.base import ExtraWork, Method, RowKind


class Damped(Section):
    power: float = result(1.0, "Of the probability that weighs a token's loss.", ge=0)


class DampedMethod(Method):
    name = "damped"
    section = Damped
    rows = RowKind.CHATS
    trainer = "nodewise.trainer.methods.damped:DampedSteps"
    metrics = {**Method.metrics, "damped/weight": "Mean weight of a token"}

    def extra_work(self, config):
        return ExtraWork(recomputes_logits=True)


METHOD = DampedMethod()
