"""Leaves results as release e0ecc61 does. It runs under that code, so its imports never change.

The plans, the jobs' leaders and the ranks are the release's. Only Snakemake and the launcher are
left out: ranks fork from this process, so that torch is imported once.
"""

# Whether ruff takes a module for ours depends on today's tree.
# isort: skip_file

import gc
import importlib
import itertools
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import torch

from nodewise.config import loader
from nodewise.node import mailbox
from nodewise.pipeline import stages, training
from nodewise.pipeline.code import copy_code
from nodewise.pipeline.make_plan import make_plan
from nodewise.pipeline.presence import Submission
from nodewise.ranks import convert, preprocess
from nodewise.ranks.train import run_in_group
from nodewise.storage.files import write_text
from nodewise.tracking.follower import send_unsent
from nodewise.tracking.ledger import Store
from nodewise.tuning import trial
from tests.support import ranks


def in_one_rank(function, task):
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (0, Path(scratch), 1, "cpu", function, (task,))
        rank = multiprocessing.get_context("fork").Process(target=ranks._rank, args=arguments)
        # A rank collects garbage, which would copy every page of this process.
        gc.freeze()
        rank.start()
        rank.join()
        assert rank.exitcode == 0, (Path(scratch) / "error-0").read_text()


def fill_cache(task, *_):
    {"preprocess": preprocess, "convert": convert}[task.kind].run(task)


def launcher(stop):
    """`stop` says in which launch, from 0, and after which step `nodewise stop` arrives."""
    launched = []

    def launch(task, cluster, places, logs, job):
        stops, steps = bool(stop) and len(launched) == stop["launch"], itertools.count(1)
        # The loop asks once a step.
        mailbox.is_asked_to_save = lambda: stops and next(steps) == stop["step"]
        launched.append(task)
        in_one_rank(run_in_group, task)
        if stops:
            job.cause = "request"

    return launch


def make(config, goal, stop=None, is_tracked=False):
    plan = make_plan(loader.load([Path(config)]), {goal}, on_slurm=False)
    copy_code(plan.code)
    plan.submission.mkdir(parents=True)
    write_text(plan.path, plan.model_dump_json(indent=2))
    Submission(
        folder=plan.submission, targets=plan.targets({goal}), is_detached=False, slurm_name=None
    ).save(plan.folder)
    stages.launch_alone = fill_cache
    training.launch = trial.launch = launcher(stop)
    try:
        for stage in ("preprocess", "convert", goal):
            if not plan.is_done(stage):
                stages.main(stage, plan.path)
    except SystemExit:
        if not stop:
            raise
    assert plan.is_done(goal) == (stop is None)
    return (plan.folder, Store.of(plan.recorded)) if is_tracked else None


def main(request, reply):
    # A forked process cannot use its parent's thread pool.
    torch.set_num_threads(1)
    # Or each export's proof would import it again.
    importlib.import_module("transformers.models.llama.modeling_llama")
    made = [make(**each) for each in json.loads(request.read_text())]
    # MLflow starts threads, so it comes after the last fork.
    for folder, store in filter(None, made):
        send_unsent(folder, store)
    ours = [m.__file__ for name, m in sys.modules.items() if name.split(".")[0] == "nodewise"]
    reply.write_text(json.dumps({"modules": ours}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
