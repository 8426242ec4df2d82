"""transformers' training on a GPU, the distance from it, and steps in which no host may wait."""

import torch

from nodewise.data.samples import Samples
from nodewise.trainer.methods.supervised import likelihood_loss
from nodewise.trainer.trainer import Trainer
from tests.support import reference, runs
from tests.support.ranks import on_ranks


def _transformers(config, dtype, rows, device):
    return reference.train(config, rows, dtype, device)._replace(model=None)


def gpu_reference(values, dtype, rows=None):
    return on_ranks(1, _transformers, runs.config_of(values), dtype, rows, accelerator="cuda")[0]


def relative_error(found, exact):
    squares = sum((found[name] - exact[name]).square().sum() for name in exact)
    return (squares / sum(gradient.square().sum() for gradient in exact.values())).sqrt().item()


def window_rows(values):
    """Pretraining's samples, as the reference's rows."""
    windows = Samples(runs.prepare(values).train_data.entry)
    return [
        2 * ([*w.inputs.tolist(), int(w.targets[-1])],)
        for w in map(windows.__getitem__, range(len(windows)))
    ]


def step_without_waiting(run, device):
    model = runs.load_model(run, device)
    trainer, samples = Trainer(model, run.config, 10), Samples(run.train_data.entry)
    # Graphs are recorded in the second step, and that does wait.
    for mode in ("default", "default", "error"):
        batch = trainer.batch([samples[number] for number in range(8)])
        torch.cuda.set_sync_debug_mode(mode)
        packs = [pack.to(device) for pack in batch.packs]
        trainer.update(packs, likelihood_loss(packs, batch.targets))
    torch.cuda.set_sync_debug_mode("default")
