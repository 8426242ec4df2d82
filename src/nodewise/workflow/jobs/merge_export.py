"""Makes a whole model of the adapters that another trainer has left in `export/`."""

from nodewise.cluster.failures import LaunchFailed
from nodewise.cluster.launch import launch_on_local_cpu
from nodewise.core.specs.tasks import MergeTask
from nodewise.core.storage.files import write_text
from nodewise.engines.base import given_in
from nodewise.engines.registry import ENGINES
from nodewise.errors import UserError, without_log
from nodewise.models.checkpoints.exports import merged_damage
from nodewise.models.peft_files import is_adapter, read_peft
from nodewise.workflow.jobs.earlier import set_aside
from nodewise.workflow.jobs.job import Job
from nodewise.workflow.jobs.status import Status


def merge_export(job: Job) -> None:
    """The adapters are the run's result, so the job does not fail if they cannot be merged."""
    plan, folder, config = job.plan, job.plan.folder, job.plan.run.config
    if damage := merged_damage(folder):
        job.note(f"{damage} Merging again. It is kept in {set_aside(folder, [folder.merged])}.")
    if folder.merged.exists() or not is_adapter(folder.export):
        return
    folder.not_merged.unlink(missing_ok=True)
    job.status.post(Status(doing="merging the adapters"))
    job.saves = False
    try:
        read_peft(folder.export)
        if ENGINES[config.train.engine].merges_first(given_in(config)):
            raise UserError(
                "they were trained on top of other adapters, which model.path lacks. Merge each in"
                " turn with nodewise convert."
            )
        task = MergeTask(cache=config.cache, model=plan.run.model, output=folder.root)
        launch_on_local_cpu(task, config.cluster, plan.launch_paths, job.log("merge"), job)
    except (UserError, LaunchFailed) as error:
        is_lasting = isinstance(error, UserError) or error.failure.kind in _LASTING
        if job.cause or not is_lasting:
            raise
        write_text(folder.not_merged, without_log(error).rstrip("."))
        return
    job.has_progressed = True
    if not any(folder.tasks.glob("trained.*")):
        # It says only that adapters cannot be scored.
        set_aside(folder, [folder.tasks])


# Failures that a restart would meet again.
_LASTING = ("user", "out_of_memory", "error")
