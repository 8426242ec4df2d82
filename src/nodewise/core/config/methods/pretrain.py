"""Pretraining: the likelihood of every token of a text."""

from nodewise.core.config.methods.base import Method, RowKind


class Pretrain(Method):
    name = "pretrain"
    rows = RowKind.TEXT
    trainer = "nodewise.trainer.methods.supervised:Supervised"


METHOD = Pretrain()
