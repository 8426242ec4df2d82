"""Evaluation after another framework's trainer, by the code that evaluates our own."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from nodewise.cluster.failures import LaunchFailed
from nodewise.cluster.launch import launch, launch_on_local_cpu
from nodewise.core.config.loader import from_values
from nodewise.core.config.sections.model import Model
from nodewise.core.specs.run import RunSpec
from nodewise.core.specs.tasks import ConvertTask, EvaluateTask, PreprocessTask
from nodewise.core.storage.run_folder import RunFolder
from nodewise.engines.base import given_in
from nodewise.engines.registry import ENGINES
from nodewise.errors import UserError, without_log
from nodewise.models.checkpoints.exports import why_not_merged
from nodewise.models.expert_checks import router_of
from nodewise.models.layout import Layout
from nodewise.models.resolve import resolve_model
from nodewise.models.valid_layouts import tensor_sizes
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.jobs.status import Status
from nodewise.workflow.plan.checks import check_inputs
from nodewise.workflow.plan.inputs import resolve_inputs

# More weights than this are spread over a node's devices.
_MAX_WEIGHTS_ON_ONE_DEVICE = 8e9


def _why_not_evaluable(run: RunSpec) -> str | None:
    engine, given = ENGINES[run.config.train.engine], given_in(run.config)
    if any(given.get(name) for name in engine.own_rewards):
        return "its reward is one of the trainer's own"
    if engine.takes_pairs(given):
        return "its rows are pairs, which only the trainer itself validates (eval.every)"
    return None if run.config.data.valid else "there is no data.valid"


def why_export_is_unusable(folder: RunFolder) -> str | None:
    """Why the export is not a complete Hugging Face model, or None if it is one."""
    if any(folder.model.glob("adapter_*")):
        return why_not_merged(folder) or "the export holds adapters"
    if not any(folder.model.glob("*.safetensors")):
        return "the export is the trainer's checkpoint, of which its own tools can make a model"
    return None


def evaluate_export(job: Job) -> str | None:
    """Evaluates the base model and the export, or returns why it could not.

    The trained model is complete without an evaluation, so that does not fail the job.
    """
    plan, folder = job.plan, job.plan.folder
    if reason := why_export_is_unusable(folder) or _why_not_evaluable(plan.run):
        return reason
    job.status.post(Status(doing="evaluating"))
    job.saves = False
    forgiven = ["user", "out_of_memory"]
    try:
        run = _for_mcore(plan.run)
        if run.model.on_transformers:
            # The other trainer may have run it under another transformers, or with more packages.
            forgiven += ["error", "killed"]
        check_inputs(run)
        cache, cluster, log = run.config.cache, run.config.cluster, job.log("evaluate")
        tokenise = PreprocessTask(cache=cache, data=[run.valid_data])
        launch_on_local_cpu(tokenise, cluster, plan.launch_paths, log, job)
        with converted_export(job, run) as trained:
            task = EvaluateTask(run=run, models={"base": run.model.entry, "trained": trained})
            launch(task, cluster, plan.launch_paths, log, job)
    except (UserError, LaunchFailed) as error:
        if isinstance(error, LaunchFailed) and error.failure.kind not in forgiven:
            raise
        return without_log(error).rstrip(".")
    return None


@contextlib.contextmanager
def converted_export(job: Job, run: RunSpec) -> Iterator[Path]:
    """The export as its backend loads it, while the block lasts. The base is converted too."""
    config, converted = run.config, job.plan.folder.work / "converted"
    export, backend = str(job.plan.folder.model), run.model.architecture.backend
    exported = config.model_copy(update={"model": Model(path=export, backend=backend)})
    trained = resolve_model(exported)
    trained = trained.model_copy(update={"entry": converted / trained.key})
    try:
        task = ConvertTask(cache=config.cache, models=[run.model, trained])
        launch_on_local_cpu(task, config.cluster, job.plan.launch_paths, job.log("evaluate"), job)
        yield trained.entry
    finally:
        shutil.rmtree(converted, ignore_errors=True)


def _for_mcore(run: RunSpec) -> RunSpec:
    """The run as the mcore engine evaluates it.

    It names only local files, as nodes may be offline.
    """
    theirs, model = run.config, run.model.shape
    ranks, tensor = theirs.cluster.ranks_per_node, 1
    is_large = run.model.weights > _MAX_WEIGHTS_ON_ONE_DEVICE
    # Tensor parallel would leave all experts on every device.
    is_split = model is not None and not router_of(model)
    if model and is_split and is_large:
        tensor = max(n for n in tensor_sizes(model) if Layout(n).is_within_nodes("tensor", ranks))
    files = [str(file.path) for file in run.valid_data.files]
    kept = {"name", "seed", "results_dir", "cache_dir", "cluster", "eval"}
    values = theirs.model_dump(mode="json", include=kept) | {
        "model.path": str(run.model.assets),
        "data": {"train": files, "valid": files},
        **{f"data.{key}": getattr(theirs.data, key) for key in ("max_length", "system_prompt")},
        **{f"train.{key}": getattr(theirs.train, key) for key in ("method", "precision")},
        "train.global_batch_size": theirs.cluster.world_size,
        "parallel.tensor": tensor,
        "parallel.shard": "weights" if is_large and not is_split else "optimizer",
    }
    if theirs.rollouts:
        values[f"{theirs.method.name}.max_new_tokens"] = theirs.rollouts.max_new_tokens
    found = resolve_inputs(from_values(values), run.valid_data.sources)
    # The rewards stay the run's: the user's own as they were submitted, and the built-in ones.
    return found.model_copy(update={"train_data": found.valid_data, "rewards": run.rewards})
