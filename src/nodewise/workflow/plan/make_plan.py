"""Decides and checks all that one command will do, before it submits a job."""

import contextlib
import math
import os
import sys
import time
import uuid
from collections.abc import Collection
from pathlib import Path

from nodewise.cluster.detect import check_launcher, resolve_cluster
from nodewise.cluster.precision import check_fp8_devices, usual_precision
from nodewise.cluster.slurm import commands, resources
from nodewise.cluster.slurm.partitions import Partition, read_partitions
from nodewise.core.config import yaml_text
from nodewise.core.config.loader import with_values
from nodewise.core.config.schema import Config
from nodewise.core.config.sections.cluster import Cluster
from nodewise.core.remembering import remembered
from nodewise.core.specs.data import TOKENISING, DataSpec
from nodewise.core.specs.model import ModelSpec
from nodewise.core.specs.run import RunSpec
from nodewise.core.storage.cache import discard_if_damaged
from nodewise.core.storage.checksums import Damaged
from nodewise.core.storage.digests import Allowance, sparing
from nodewise.core.storage.run_folder import RunFolder
from nodewise.data import summary
from nodewise.data.shards.damage import discard_damaged, discard_if_shards_are_damaged
from nodewise.data.shards.plan import Shard, lacking, shards_of
from nodewise.data.shards.spans import LINKS
from nodewise.engines.registry import check_layout
from nodewise.errors import NodewiseError, UserError
from nodewise.models.checkpoints.folders import ASSETS, OWN_NAMES, TRACKER
from nodewise.models.costs import offloaded_bytes, summed_costs
from nodewise.models.lora_costs import trained_weights, tuning_of
from nodewise.models.resolve import resolve_architecture
from nodewise.models.valid_layouts import layout_of
from nodewise.workflow.plan import identity, lm_eval_plan, stored_tokens
from nodewise.workflow.plan.checks import check_inputs
from nodewise.workflow.plan.code_snapshot import describe_code
from nodewise.workflow.plan.first_backend import (
    carries_on_as_begun,
    on_its_first_backend,
    with_its_first_teacher,
)
from nodewise.workflow.plan.inputs import resolve_inputs
from nodewise.workflow.plan.plan import READING, Plan, needs_sweep
from nodewise.workflow.plan.resumption import stored_runs
from nodewise.workflow.plan.scaling_points import at_largest, plan_scale
from nodewise.workflow.plan.sweep_space import SweepSpec, check_space_keys, plan_sweep

_DOCTOR_MINUTES, _LAYOUTS_MINUTES = 15, 60
_SHARDS_A_CORE = 4


def make_plan(
    config: Config,
    goals: Collection[str],
    on_slurm: bool,
    dry_run: bool = False,
    with_tasks: bool = True,
    force: bool = False,
    spares: bool = False,
    partitions: dict[str, Partition] | None = None,
) -> Plan:
    """`goals` are stages. `on_slurm` says whether Snakemake will submit the jobs.

    If it `spares` this host, large files that are new stay unread, and the plan is provisional.
    """
    allowance = Allowance()

    def whole_inputs(config: Config) -> RunSpec:
        with sparing(allowance) if spares else contextlib.nullcontext():
            return _without_damaged_entries(resolve_inputs(config))

    _check_folders(config)
    check_space_keys(config)
    given, config = config, lm_eval_plan.without_tasks(config)
    if "scale" in goals:
        if {*goals} != {"scale"}:
            raise UserError("scale has node counts of its own, so it must be the only target.")
        config = at_largest(config)
    known = (partitions or _partitions(dry_run)) if on_slurm else {}
    partition = resources.find_partition("cluster.partition", config.cluster.partition, known)
    pinned = whole_inputs(config)
    if config.model.backend == "auto":
        pinned = on_its_first_backend(config, pinned, whole_inputs, force)
    pinned = pinned if force else with_its_first_teacher(pinned, whole_inputs)
    cluster = resolve_cluster(config.cluster, on_slurm, partition, dry_run)
    precision = _precision(pinned, cluster, force)
    offered = partition.gres if partition else []
    precision = precision or usual_precision(cluster, on_slurm, offered, dry_run)
    recorded = with_values(pinned.config, {"train.precision": precision})
    run = pinned.model_copy(update={"config": recorded.model_copy(update={"cluster": cluster})})
    run = run if force else stored_tokens.of_run(run)

    has_tasks = with_tasks and "train" in goals and given.eval.tasks
    harness = lm_eval_plan.plan_tasks(given, run) if has_tasks else None
    if harness:
        _discard_if_damaged(harness.tasks.entry)

    chooses = "train" in goals and config.parallel.auto
    sweep = plan_sweep(run, whole_inputs) if needs_sweep(config, goals) else None
    sweep = sweep and stored_tokens.of_sweep(sweep, run)
    runs = [*(sweep.variants.values() if sweep else ()), *([run] if {*goals} - {"sweep"} else ())]
    for each in runs:
        if min(each.train_data.tokenising, each.valid_data.tokenising) < TOKENISING:
            _without_damaged_entries(each)
        check_inputs(each)
    if "doctor" in goals or ("train" in goals and not chooses):
        check_layout(run)
    if "doctor" in goals and cluster.check_layouts and cluster.world_size == 1:
        raise UserError("one rank has no layouts to check. Raise cluster.devices_per_node.")
    doctor_minutes = _LAYOUTS_MINUTES if cluster.check_layouts else _DOCTOR_MINUTES

    # Another framework's trainer reads the files as they come.
    ours, theirs = [r for r in runs if r.is_mcore], [r for r in runs if not r.is_mcore]
    data = {d.entry: d for r in ours for d in (r.train_data, r.valid_data) if not d.entry.exists()}
    models = {m.key: m for r in ours for m in r.models if not m.entry.exists()}
    needed: list[DataSpec | ModelSpec] = [*data.values(), *models.values()]
    needed += [spec for r in theirs for spec in (r.model, r.train_data, r.valid_data)]
    files = {file.path: file for spec in needed for file in spec.files if not file.path.exists()}
    largest = max((m for r in runs for m in r.models), key=lambda model: model.weights)
    cpus = resources.find_partition("cluster.cpu_partition", cluster.cpu_partition, known)
    offloaded = max((_offloaded(each, sweep) for each in ours), default=0)
    share = 1 if theirs else max(_trained(r, sweep) for r in ours) / largest.weights
    training = resources.training_resources(
        cluster, largest.weights, partition, bool(theirs), offloaded=offloaded, trained_share=share
    )
    converting = max(
        (resources.cpu_resources(cluster, m.shape, cpus) for r in runs for m in r.models),
        key=lambda asked: int(asked["mem_mb"]),
    )
    shards = shards_of(data.values())
    _warn_of(discard_damaged([shard.folder for shard in shards]))
    tokenising = resources.cpu_resources(cluster, None, cpus)
    plan = Plan(
        recorded=lm_eval_plan.with_tasks_of(given, recorded),
        run=run,
        sweep=sweep,
        scale=plan_scale(run) if "scale" in goals else None,
        harness=harness,
        task_data=harness.tasks if harness and not harness.tasks.entry.exists() else None,
        downloads=list(files.values()),
        data=list(data.values()),
        models=list(models.values()),
        resources={
            **dict.fromkeys(READING, tokenising),
            "convert": converting,
            **dict.fromkeys(("train", "sweep", "trials", "scale"), training),
            "tasks": resources.training_resources(
                lm_eval_plan.one_node(cluster, harness.devices if harness else 1),
                largest.weights,
                partition,
                saves=False,
            ),
            "doctor": training | {"runtime": min(int(training["runtime"]), doctor_minutes)},
        },
        on_slurm=on_slurm,
        code=describe_code(config.cache),
        directory=Path.cwd(),
        submission=RunFolder(run.folder).submissions / submission_name(),
        force=force,
        shard_jobs=_shard_jobs(lacking(shards), cluster, tokenising) if on_slurm else 0,
    )
    will_launch = any(
        goal in ("train", "sweep", "scale", "doctor") and not plan.is_done(goal) for goal in goals
    )
    if harness and not plan.is_done("tasks"):
        lm_eval_plan.check_installed(cluster)
    if will_launch and _tries_fp8(run.config):
        check_fp8_devices(cluster, on_slurm, offered, dry_run)
    if will_launch and not dry_run:
        check_launcher(config.cluster, cluster, on_slurm)
    return plan


def submission_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def check_without_data(config: Config, on_slurm: bool, dry_run: bool) -> None:
    """What can be found wrong with a run whose data a job has yet to make."""
    _check_folders(config)
    check_space_keys(config)
    known = _partitions(dry_run) if on_slurm else {}
    partition = resources.find_partition("cluster.partition", config.cluster.partition, known)
    cluster, model = resolve_cluster(config.cluster, on_slurm, partition, dry_run), None
    resources.training_resources(cluster, 0, partition)
    if config.train.engine == "mcore":
        # A job may have to make the model too. If not, the plan will say what is wrong with it.
        with contextlib.suppress(UserError):
            model = resolve_architecture(config)
    # A job may have to make the teacher too, but it must be named.
    config.method.teacher(config)
    if model and not config.parallel.auto:
        layout_of(config, model)
    if _tries_fp8(config):
        check_fp8_devices(cluster, on_slurm, partition.gres if partition else [], dry_run)
    if not dry_run:
        check_launcher(config.cluster, cluster, on_slurm)


def _tries_fp8(config: Config) -> bool:
    swept = config.sweep.space.get("train.precision")
    return config.train.precision == "fp8" or (isinstance(swept, list) and "fp8" in swept)


def _offloaded(run: RunSpec, sweep: SweepSpec | None) -> int:
    """The most bytes of optimizer state that the run, or a trial of it, keeps in host memory."""
    config, model, space = run.config, run.model.architecture, sweep.space if sweep else {}
    if isinstance(modes := space.get("parallel.offload"), list) and "optimizer" in modes:
        config = with_values(config, {"parallel.offload": "optimizer"})
    layers = None if "train.last_layers" in space else config.train.last_layers
    is_fp32 = config.train.precision == "fp32" and "train.precision" not in space
    # A vision tower counts, as the data may turn out to have images.
    trained = int(summed_costs(model, layers).weights) if layers else _trained(run, sweep)
    return offloaded_bytes(config, model, is_fp32) * trained


def _trained(run: RunSpec, sweep: SweepSpec | None) -> int:
    """The most weights that LoRA leaves the run, or a trial of it, to train."""
    space, lora = sweep.space if sweep else {}, tuning_of(run.config)
    ranks = space.get("lora.rank", [lora and lora.rank])
    ranks = ranks if isinstance(ranks, list) else [ranks.high]
    if not (lora and all(ranks)) or space.keys() & {"lora.targets", "lora.train_whole"}:
        return run.model.weights
    return trained_weights(run.model.architecture, lora._replace(rank=int(max(ranks))))


def _shard_jobs(todo: list[Shard], cluster: Cluster, each: resources.Resources) -> int:
    """A job is worth its wait in the queue if each of its cores gets a few shards."""
    shards = sum(min(1, shard.size / shard.data.shard_bytes) for shard in todo)
    count = min(cluster.cpu_jobs, math.ceil(shards / _SHARDS_A_CORE / int(each["cpus_per_task"])))
    return count if count > 1 else 0


def _without_damaged_entries(run: RunSpec) -> RunSpec:
    """From here on, a damaged cache entry is one that does not exist, and so is made again."""
    if run.is_mcore:
        for model in run.models:
            own = [OWN_NAMES] if model.on_transformers else ["metadata.json", "common.pt"]
            weights = (f"release/{name}" for name in (".metadata", *own))
            _discard_if_damaged(model.entry, *weights, TRACKER, f"{ASSETS}/config.json")
        for data in (run.train_data, run.valid_data):
            own = [LINKS] if (data.entry / LINKS).exists() else ["tokens.bin", "tokens.idx"]
            _discard_if_damaged(data.entry, summary.FILE, *own)
            _warn_of(discard_if_shards_are_damaged(data.entry))
    return run


def _discard_if_damaged(entry: Path, *needed: str) -> None:
    _warn_of(discard_if_damaged(entry, *needed))


def _warn_of(damage: Damaged | None) -> None:
    if damage:
        print(f"Warning: {damage} It will be made again.", file=sys.stderr)


@remembered()
def _partitions(dry_run: bool) -> dict[str, Partition]:
    """A dry run may be made far from the cluster."""
    if dry_run and not commands.available():
        return {}
    try:
        return read_partitions()
    except NodewiseError as error:
        if not dry_run:
            raise
        print(f"Warning: no partition's limits are checked, as {error}", file=sys.stderr)
        return {}


def _check_folders(config: Config) -> None:
    for key, folder in (("results_dir", config.results_dir), ("cache_dir", config.cache)):
        if {"{", "}"} & set(str(folder)):
            raise UserError(f"{key}: Snakemake cannot use the braces in {folder}. Choose another.")
        if "?" in str(folder) and key == "results_dir":
            raise UserError(f"{key}: MLflow cannot use the ? in {folder}. Choose another.")
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise UserError(f"{key}: cannot write to {folder}, as {nearest} is no writable folder.")


def _precision(run: RunSpec, cluster: Cluster, force: bool) -> str | None:
    """As given or begun: `auto` must not restart a run because the cluster changed."""
    if run.config.train.precision != "auto":
        return run.config.train.precision
    if run.origin:
        return str(run.origin.identity["train.precision"])
    for folder in [] if force else stored_runs(RunFolder(run.folder)):
        if state := identity.read_state(folder):
            begun = str(state.identity["train.precision"])
            if carries_on_as_begun(folder, state, run):
                return begun
    # A study that began in bf16 on an old GPU goes on so too.
    own = RunFolder(run.folder)
    for study in (own.sweep, own.scale) if cluster.accelerator == "cuda" else ():
        with contextlib.suppress(UserError, KeyError, TypeError):
            if (
                study.config.exists()
                and yaml_text.read(study.config)[0]["train"]["precision"] == "bf16"
            ):
                return "bf16"
    return None
