"""A run whose blocks are traced as on a GPU, with no code generated for them."""

import functools
import os

import torch

from nodewise.trainer.entrypoints.train import run_in_group
from nodewise.trainer.model.transformers.model import TransformersModel


def train_traced(task, device):
    """Which code a block is given is settled before any is generated."""
    os.environ.update(TORCHDYNAMO_DISABLE="0")
    torch.compile = functools.partial(torch.compile, backend="eager")
    TransformersModel.compiles = lambda _: True
    run_in_group(task, device)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
