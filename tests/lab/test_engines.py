"""Other frameworks' own trainers, on two Slurm nodes."""

import json
import re

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from nodewise.analysis.study_records import read_trials
from nodewise.core.config import loader
from nodewise.core.storage.files import read_json, read_lines
from tests.support import runs, tiny, tiny_vision
from tests.support.commands import finish, wait_until
from tests.support.lab import ON_SLURM, SITE, folder_of, weights
from tests.support.needs import engine_python, shared

pytestmark = pytest.mark.engines


def _values(lab, name, engine, args, **keys):
    keys = {"train__steps": 4, "train__global_batch_size": 4} | keys
    own = {"train.engine": engine, "engine.python": engine_python(engine), "engine.args": args}
    return lab.tiny_run(name, "engines", **keys) | own


def _snakemake(lab, values, *target):
    config = lab.config(values)
    return lab.start("snakemake", *target, "--profile", "slurm", "--configfile", config, SITE)


def _ran_on_both_nodes(lab, values):
    assert lab.steps_in_mlflow(values) == list(range(1, values["train.steps"] + 1))
    for node, host in enumerate(("g1", "g2")):
        log = (folder_of(values).logs / f"train-node{node}.log").read_text()
        assert f"node {node} of 2 is {host}" in log


def _changed(values):
    """The names of the tensors that training has changed."""
    before = load_file(values["model.path"] / "model.safetensors")
    after = load_file(folder_of(values).export / "model.safetensors")
    assert after.keys() == before.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_llamafactory_trains_is_evaluated_and_is_explained(lab):
    values = _values(lab, "factory", "llamafactory", {"template": "default"})
    values |= {"data.valid": values["data.train"], "eval.every": 2}
    finish(_snakemake(lab, values))

    _ran_on_both_nodes(lab, values)
    folder = folder_of(values)
    theirs = read_json(folder.export / "trainer_state.json")["log_history"]
    assert runs.column(folder, "train/loss") == [step["loss"] for step in theirs if "loss" in step]
    assert ["eval/loss" in step for step in read_lines(folder.metrics)] == [False, True] * 2
    # Four steps of four samples, over 40 rows.
    assert theirs[-1]["epoch"] == approx(0.4)
    assert "model.layers.0.mlp.up_proj.weight" in _changed(values)
    scores = read_json(folder.eval_metrics)
    assert scores["trained"]["loss"] < scores["base"]["loss"]
    assert json.loads(lab.ask("nodewise", "explain", folder.root, "--json"))


def test_a_stopped_run_resumes_to_the_weights_of_an_unbroken_one(lab):
    keys = {"train__steps": 500, "train__save_every": 1000}
    whole, broken = (
        _values(lab, name, "llamafactory", {"template": "default"}, **keys)
        for name in ("whole", "broken")
    )
    finish(_snakemake(lab, whole))
    config, folder = lab.config(broken), folder_of(broken)
    lab.ask("nodewise", "run", config, *ON_SLURM, "--detach")
    wait_until(lambda: folder.metrics.exists() and read_lines(folder.metrics))
    lab.ask("nodewise", "stop", folder.root)

    assert 0 < len(read_lines(folder.metrics)) < 500
    assert not lab.processes("llamafactory.launcher", folder.root)
    finish(lab.start("nodewise", "run", config, *ON_SLURM))
    assert runs.column(folder, "step") == list(range(1, 501))
    assert weights(broken) == weights(whole)


def test_a_sweep_over_the_micro_batch_runs_on_llamafactory(lab):
    space = {"train.micro_batch_size": [1, 8]}
    keys = {"sweep__space": space, "sweep__steps": 6, "train__global_batch_size": 16}
    values = _values(lab, "swept", "llamafactory", {"template": "default"}, **keys)
    finish(_snakemake(lab, values, "sweep"))

    sweep = folder_of(values).sweep
    small, large = sorted(read_trials(sweep), key=lambda t: t.point["train.micro_batch_size"])
    assert large.state == "COMPLETE"
    # Whether the slower is slow enough to be pruned depends on the machine.
    is_pruned = small.state == "PRUNED" and 0 < small.value < 0.7 * large.value
    assert small.state == "COMPLETE" or is_pruned
    assert loader.load([lab.config(values), sweep.best]).train.micro_batch_size == 8


def test_swift_does_grpo_with_the_users_reward(lab):
    keys = {"train__method": "grpo", "train__global_batch_size": 2, "train__micro_batch_size": 2}
    values = _values(
        lab, "rewarded", "swift", {"model_type": "llama", "template": "chatml"}, **keys
    )
    rows = [
        {"messages": [{"role": "user", "content": f"{n} + 1?"}], "solution": str(n + 1)}
        for n in range(24)
    ]
    (reward := values["model.path"] / "reward.py").write_text(
        "def odd(completions, prompts, ground_truth, **_):\n"
        "    assert [int(p.split()[0]) + 1 for p in prompts] == list(map(int, ground_truth))\n"
        "    return [10 + sum(text.encode()) % 2 for text in completions]\n"
    )
    values |= {"data.train": tiny.write_rows(values["model.path"] / "sums.jsonl", rows)}
    values |= {"grpo.group_size": 4, "grpo.max_new_tokens": 8}
    values |= {"grpo.rewards": ["math", f"{reward}:odd"]}
    finish(_snakemake(lab, values))

    _ran_on_both_nodes(lab, values)
    for step in read_lines(folder_of(values).metrics):
        assert 10 <= step["reward/mean"] <= 12
        phases = [step[f"timing_s/{name}"] for name in ("data", "gen", "reward", "update_actor")]
        assert min(phases) > 0
        assert sum(phases) == approx(step["timing_s/step"])
    assert _changed(values)


def test_swift_tunes_a_vision_language_model(lab):
    model = tiny_vision.model(lab.home / "vision")
    data = tiny.write_rows(model / "rows.jsonl", tiny_vision.rows(model, 24))
    args = {"model_type": "qwen2_vl", "template": "qwen2_vl", "freeze_vit": False}
    values = _values(lab, "seeing", "swift", args, model__path=model, data__train=data)
    output = finish(_snakemake(lab, values))

    _ran_on_both_nodes(lab, values)
    assert any("visual.blocks" in name for name in _changed(values))
    assert "The model was not evaluated" in output


def test_verl_gets_a_ray_cluster_of_both_nodes_which_ends_with_the_job(lab):
    values = _values(lab, "rayed", "verl", {}, train__method="grpo")
    # verl's own `main`, with its loader and checks, but for the trainer, which needs GPUs.
    (entry := values["model.path"] / "entry.py").write_text(
        "import os, socket, ray\n"
        "from verl.trainer import main_ppo\n"
        "def run_ppo(config, **_):\n"
        "    ray.init()\n"
        "    where = ray.remote(num_cpus=0)(lambda: socket.gethostname())\n"
        "    nodes = [{f'node:{n[\"NodeManagerAddress\"]}': 0.1} for n in ray.nodes()]\n"
        "    hosts = ray.get([where.options(resources=n).remote() for n in nodes])\n"
        "    print('tasks ran on', *sorted(hosts), 'for', config.trainer.nnodes, 'nodes')\n"
        "main_ppo.run_ppo = run_ppo\n"
        "main_ppo.main()\n"
    )
    values |= {"engine.entry": entry, "data.train": shared("verl/gsm8k_test.parquet")}
    output = finish(_snakemake(lab, values | {"grpo.rewards": ["gsm8k"]}), status=2)

    log = (folder_of(values).logs / "train-node0.log").read_text()
    assert "Ray is up on g1, g2" in log
    assert "tasks ran on g1 g2 for 2 nodes" in log
    # A trainer that ends early must not pass for a finished run.
    assert "verl ended after step 0 of 4, with no error" in output
    assert not re.search(r"raylet|gcs_server", lab.ask("ps", "-e", role="admin"))
