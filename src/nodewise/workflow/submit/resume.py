"""From a command's config files to the plan of what is left to do."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from nodewise.cluster.launchers.env import node_rank_from_env
from nodewise.core import hub_revisions
from nodewise.core.config import loader, yaml_text
from nodewise.core.config.experiment import Experiment, expand
from nodewise.core.config.schema import Config
from nodewise.core.storage.disk_space import require_space
from nodewise.core.storage.run_folder import ExperimentFolder, RunFolder
from nodewise.errors import UserError
from nodewise.workflow.plan.code_snapshot import DEMO_CONFIG
from nodewise.workflow.plan.make_plan import make_plan
from nodewise.workflow.plan.plan import Plan, needs_sweep
from nodewise.workflow.submit.attach import attach
from nodewise.workflow.submit.worker_node import run_worker_node
from nodewise.workflow.sweeps.trial_store import has_points_to_retry, revisit_finished_sweep


def load_experiment(
    files: Sequence[Path], overrides: Sequence[str], needs_data: bool = True
) -> Experiment:
    """Loads the user's config, or the demo's if no file at all is given."""
    experiment = expand(loader.read_layers(files or [DEMO_CONFIG], overrides, needs_data))
    return experiment.with_configs(lambda config: _where_it_lies(config, files))


def load_config(files: Sequence[Path], overrides: Sequence[str]) -> Config:
    """Of an experiment, it gives the first run's, with the experiment's name."""
    return load_experiment(files, overrides).config


def refuse_own_best(experiment: Experiment, files: Sequence[Path], goals: Collection[str]) -> None:
    config = experiment.config
    best = RunFolder(config.results_dir / config.name).sweep.best
    if needs_sweep(config, goals) and best.resolve() in [file.resolve() for file in files]:
        raise UserError(
            f"{best} is among the configs, but this command's sweep would replace it, and the same"
            " command would then mean another run. Use a copy of it, or another name."
        )


def _where_it_lies(config: Config, files: Sequence[Path]) -> Config:
    """A run's own config.yaml names the folder that it was written in, which may have moved."""
    named = config.results_dir / config.name
    for file in files if not named.exists() else ():
        here = ExperimentFolder(file.resolve().parent)
        if file.resolve() == here.config and (here.state.exists() or here.record.exists()):
            stored = yaml_text.read(file)[0]
            if (stored.get("results_dir"), stored.get("name")) == (str(named.parent), named.name):
                place = {"results_dir": str(here.root.parent), "name": here.root.name}
                return loader.with_values(config, place)
    return config


def require_space_for(folder: RunFolder) -> None:
    require_space(folder.root, Path(tempfile.gettempdir()))


def plan_or_attach(
    config: Config,
    goals: Collection[str],
    on_slurm: bool,
    dry_run: bool,
    may_wait: bool = True,
    with_tasks: bool = True,
    force: bool = False,
) -> Plan:
    """Returns the plan for what is left to do.

    If an earlier command left work running, this first follows that work until it has ended.
    """
    plan = make_plan(config, goals, on_slurm, dry_run, with_tasks, force, spares=True)
    if dry_run:
        return plan
    cluster = plan.run.config.cluster
    if plan.unread and cluster.launcher == "env":
        # On a platform this is no login node, and the other nodes need the final plan at once.
        plan = make_plan(config, goals, on_slurm, dry_run, with_tasks, force)
    if not all(map(plan.is_done, plan.final_stages(goals))):
        require_space_for(plan.folder)
    hub_revisions.save(plan.folder.root)
    if cluster.launcher == "env" and (node_rank := node_rank_from_env(cluster)) and node_rank.rank:
        for goal in goals:
            run_worker_node(plan, goal, node_rank)
        raise SystemExit(0)
    # On a platform the nodes start together, so nothing earlier can be alive.
    # A provisional plan's work has other names, so whoever made it late attaches.
    if cluster.launcher == "env" or plan.awaits_digests(goals):
        return plan
    # A command that is to train again would otherwise wait for a run, and then set it aside.
    if attach(plan.recorded, plan.targets(goals), may_wait and not force):
        return make_plan(config, goals, on_slurm, with_tasks=with_tasks, spares=True)
    revisit_studies(plan, goals)
    return plan


def revisit_studies(plan: Plan, goals: Collection[str]) -> None:
    revisit_finished_sweep(plan)
    for stage in {"sweep", "scale"} & {*goals}:
        if plan.is_done(stage) and has_points_to_retry(plan.folder.study_of(stage)):
            plan.marker(stage).unlink()
