"""Goes as far as training would before it loads the model."""

from nodewise.core.specs.tasks import DoctorTask
from nodewise.core.storage.run_folder import RunFolder
from nodewise.models.layout import Layout, layout_of
from nodewise.trainer import distributed
from nodewise.trainer.entrypoints.collective_check import check_collectives
from nodewise.trainer.kernels.choose import kernels_for


def run(task: DoctorTask) -> None:
    device = distributed.claim_device(task.run.config.cluster.accelerator)
    distributed.join_from_environment(device, task.run.config.cluster)
    run, world = task.run, sum(task.run.config.cluster.ranks_per_node)
    # Another trainer forms groups of its own, so the one that is timed is of all ranks.
    everyone = Layout(1, 1, world, 1, False, 1, 1, ())
    distributed.arrange(layout_of(run.config, run.model.architecture) if run.is_mcore else everyone)
    check_collectives(RunFolder(run.folder), device)
    if run.is_mcore:
        kernels_for(device)
    distributed.leave()
