"""Evaluates the model that another framework's trainer began with, and the one that it made."""

import torch

from nodewise.checkpoints import folders
from nodewise.evaluation.evaluate import evaluate
from nodewise.models.layout import layout_of
from nodewise.specs.tasks import EvaluateTask
from nodewise.storage.run_folder import RunFolder
from nodewise.training import runtime
from nodewise.training.model import Model


def run(task: EvaluateTask) -> None:
    config, architecture = task.run.config, task.run.model.architecture
    device = runtime.claim_device(config.cluster.accelerator)
    runtime.join_from_environment(device, config.cluster)
    runtime.arrange(layout := layout_of(config, architecture))
    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    model = Model(architecture, layout, dtype, device)
    for name, entry in task.models.items():
        model.load(folders.weights_of(entry))
        evaluate(model, task.run).write(RunFolder(task.run.folder).evaluation(name))
    runtime.leave()
