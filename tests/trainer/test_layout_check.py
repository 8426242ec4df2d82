"""`nodewise doctor --layouts`, on CPU ranks."""

import math
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist

from nodewise.cli import doctor as command
from nodewise.cluster.agent import mailbox
from nodewise.core.config import loader
from nodewise.core.specs.tasks import DoctorTask
from nodewise.errors import UserError
from nodewise.models.layout import Layout
from nodewise.trainer.entrypoints import collective_check, doctor
from nodewise.trainer.model.megatron.optimizer import DistributedAdamW
from nodewise.trainer.tiny_problem import layouts_to_check, tiny_model
from nodewise.trainer.trainer import Trainer
from nodewise.workflow.plan.make_plan import make_plan
from tests.support import runs
from tests.support.commands import nodewise
from tests.support.ranks import RanksFailed, on_ranks


def _plan(folder, monkeypatch, *overrides):
    """What the command would run, with no config."""
    given = []
    monkeypatch.setattr(command, "run_workflow", lambda _, *layers, **__: given.extend(layers[:2]))
    command.run_doctor([], [f"results_dir={folder}", *overrides], None, layouts=True)
    return make_plan(loader.load(*given), {"doctor"}, on_slurm=False)


def test_with_no_config_it_takes_all_gpus_and_needs_no_download(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "visible_gpus", lambda: 3)
    plan = _plan(tmp_path, monkeypatch)
    assert (plan.run.config.cluster.world_size, plan.downloads) == (3, [])
    with pytest.raises(UserError, match="one rank has no layouts to check"):
        _plan(tmp_path, monkeypatch, "cluster.devices_per_node=1")


@pytest.mark.parametrize("world", [2, 3, 6, 8, 64])
def test_every_split_of_the_ranks_is_tried(world):
    layouts = layouts_to_check(tiny_model(world), world)
    splits = {(t, p) for t in range(1, 9) for p in range(1, 9) if world % (t * p) == 0}
    expected = [(t, p, chunks) for t, p in splits for chunks in ([1, 2] if p > 1 else [1])]
    whole = [(x.tensor, x.pipeline, x.interleave) for x in layouts if x.context == 1]
    assert sorted(whole) == sorted(expected)
    split = {(1, 1, c) for c in range(2, 9)} | {(2, 1, 2), (1, 2, 2), (2, 2, 2)}
    found = [(x.tensor, x.pipeline, x.context) for x in layouts if x.context > 1]
    assert sorted(found) == sorted(own for own in split if world % math.prod(own) == 0)
    assert {x.world for x in layouts} == {world}


def _check(task, box, plant, device):
    os.environ[mailbox.VARIABLE] = str(box)
    mailbox.folder.cache_clear()
    plant()
    doctor.run_in_group(task, device)


def _faults():
    """Pipeline stages meet neither."""
    finalize = sys.modules["megatron.core.distributed.finalize_model_grads"]
    # Under tensor parallel, the gradients of norms are not summed.
    finalize._allreduce_non_tensor_model_parallel_grads = lambda *_, **__: None
    finish = DistributedAdamW.finish

    @torch.no_grad()
    def with_a_wrong_copy(optimizer):
        finish(optimizer)
        # One number of the second replica's last weights is gathered wrongly.
        if optimizer.overlaps and dist.get_rank() == 1:
            list(optimizer.chunks[0].parameters())[-1][0] += 1e-2

    DistributedAdamW.finish = with_a_wrong_copy


def test_planted_faults_are_caught_at_their_layouts_and_no_other(tmp_path, monkeypatch):
    task = DoctorTask(
        run=_plan(tmp_path, monkeypatch, "cluster.devices_per_node=2").run, layouts=True
    )
    with pytest.raises(RanksFailed, match="3 of 5 layouts do not train as one rank does"):
        on_ranks(2, _check, task, tmp_path, _faults)
    rows = re.findall(r"(?m)^(TP.*?)  .* (\w+)$", "\n".join(mailbox.collect(tmp_path, "note")))
    assert dict(rows) == {
        "TP 1 x PP 1 x DP 2": "DIFFERS",
        "TP 1 x PP 2 x DP 1": "ok",
        "TP 1 x PP 2 x DP 1, interleaved": "ok",
        "TP 2 x PP 1 x DP 1": "DIFFERS",
        "TP 1 x PP 1 x DP 1 x CP 2": "DIFFERS",
    }


@pytest.mark.slow
def test_the_command_passes_on_two_nodes_and_fails_on_a_bad_link(tmp_path):
    keys = ["cluster.nodes=2", "cluster.launcher=local", "cluster.accelerator=cpu"]
    options = [f"--set={key}" for key in [*keys, "cluster.devices_per_node=1"]]
    said = nodewise("doctor", "--layouts", *options, "--set=train.precision=bf16", cwd=tmp_path)
    assert "All 5 layouts train as one rank does." in said
    (tmp_path / "sitecustomize.py").write_text(_BAD_LINK)
    options.append(f"--set=cluster.setup=export PYTHONPATH={tmp_path}")
    said = nodewise("doctor", "--layouts", *options, cwd=tmp_path, status=1)
    assert re.search(r"TP 1 x PP 2 x DP 1 .* DIFFERS", said)
    assert re.search(r"TP 2 x PP 1 x DP 1 .* ok", said)


# What one stage sends to the next is off by a thousandth.
_BAD_LINK = """
import os
if "RANK" in os.environ:
    from torch.distributed import ProcessGroup
    send = ProcessGroup.send
    ProcessGroup.send = lambda group, tensors, *rest: send(group, [tensors[0] * 1.001], *rest)
"""


def _groups_timed_and_used(run, device):
    timed, measure = [], collective_check._measure
    collective_check._measure = lambda *given: timed.append(given[1]) or measure(*given)
    # Nothing is to be handed to all ranks.
    dist.all_gather_object, gather = None, dist.all_gather_object
    groups = runs.form_groups(Layout(data=2, chunk_layers=(4,), expert=2), device)
    collective_check.check_collectives(runs.RunFolder(run.folder), groups, device)
    dist.all_gather_object = gather
    assert any(group is groups.experts for group in timed)
    model = runs.model_of(run, groups, device)
    (chunk,) = Trainer(model, run.config, 1).optimizer.chunks
    return [buffer.data_parallel_group is timed[0] for buffer in chunk.buffers]


def test_the_data_parallel_group_that_is_timed_is_the_one_that_sums_gradients(values):
    run = make_plan(runs.config_of(values | runs.layout(data=2)), {"doctor"}, on_slurm=False).run
    assert on_ranks(2, _groups_timed_and_used, run) == [[True]] * 2
