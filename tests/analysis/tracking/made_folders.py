"""Run folders and experiments with only what tracking reads."""

import itertools
import shutil
import time

from mlflow import MlflowClient

from nodewise.analysis.experiment_records import ExperimentRecord, Member, Variant
from nodewise.analysis.study_records import Study, Trial
from nodewise.analysis.tracking import sending
from nodewise.analysis.tracking.backlog import Backlog
from nodewise.analysis.tracking.sent import TrackingStore, default_uri
from nodewise.core.storage.files import write_json, write_lines, write_text
from nodewise.core.storage.run_folder import ExperimentFolder, RunFolder

RATE = "stages.rl.train.lr"


def store_in(results, experiment="nodewise"):
    return TrackingStore(default_uri(results), experiment)


def send_unsent(folder, store):
    """All of it, however long that takes."""
    backlog, checks = Backlog(folder, store), True
    while sending.send_backlog(backlog, checks).behind:
        checks = False
        time.sleep(sending.GIVE_WAY_S)


def write_steps(folder, losses, time=1.0):
    lines = [{"step": step, "time": time + step, "train/loss": x} for step, x in losses.items()]
    write_lines(folder.metrics, lines)


def made(root, run_id, losses, experiment="nodewise", uri="null", status="finished"):
    folder = RunFolder(root)
    tracking = f"tracking: {{uri: {uri}, experiment: {experiment}}}"
    write_text(folder.config, f"name: {root.name}\nresults_dir: {root.parent}\n{tracking}\n")
    write_json(folder.state, {"id": run_id, "status": status, "steps": 9})
    write_text(folder.report, run_id)
    write_steps(folder, losses)
    return folder


def with_sweep(folder):
    Study(id="s", identity="", objectives=["throughput"], status="finished").save(folder.sweep)
    shutil.copyfile(folder.config, folder.sweep.config)
    (trial := Trial(number=0, point={"seed": 1}, state="COMPLETE")).save(folder.sweep)
    write_steps(trial.run_folder(folder.sweep), {1: 7.0})
    return folder


def losses_in(store):
    """Each run's name and losses, by its MLflow id."""
    client = MlflowClient(store.uri)
    found = client.search_runs([client.get_experiment_by_name(store.experiment).experiment_id])
    history = [client.get_metric_history(run.info.run_id, "train/loss") for run in found]
    return {
        run.info.run_id: (run.info.run_name, sorted((m.step, m.value) for m in metrics))
        for run, metrics in zip(found, history, strict=True)
    }


def runs_in(store):
    """By name, which no two may share."""
    found = MlflowClient(store.uri).search_runs(["1"])
    by_name = {run.info.run_name: run for run in found}
    assert len(by_name) == len(found)
    return by_name


def tree_in(store):
    """Each run's name and its parent's, in order."""
    found = MlflowClient(store.uri).search_runs(["1"])
    names = {run.info.run_id: run.info.run_name for run in found} | {None: ""}
    return sorted((names[r.data.tags.get("mlflow.parentRunId")], r.info.run_name) for r in found)


def made_experiment(root, rates, seeds, status="finished"):
    """SFT for each seed, and then RL for each rate. Runs that exist stay as they are."""
    folder, members, variants = ExperimentFolder(root), {}, []
    for rate, seed in itertools.product(rates, seeds):
        sft, rl, point = f"runs/sft-{seed}", f"runs/rl-{rate}-{seed}", {RATE: rate, "seed": seed}
        members[sft] = Member(folder=sft, stage="sft", point={"seed": seed})
        members[rl] = Member(folder=rl, stage="rl", point=point, parent=sft)
        variants.append(Variant(point=point, runs={"sft": sft, "rl": rl}))
    for number, name in enumerate(members):
        if not (root / name).exists():
            made(root / name, name.replace("/", "-").replace(".", ""), {1: float(number)})
    write_text(folder.config, f"name: {root.name}\nmatrix: {{{RATE}: {rates}, seed: {seeds}}}\n")
    ExperimentRecord(
        id="e",
        name=root.name,
        status=status,
        keys=[RATE, "seed"],
        stages=["sft", "rl"],
        variants=variants,
        members=[*members.values()],
    ).save(folder)
    return folder
