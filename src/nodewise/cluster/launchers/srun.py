"""Launches one task on each node of the Slurm allocation that this process runs in."""

import os
from collections.abc import Iterator
from pathlib import Path

from nodewise.cluster.launchers.base import Channel, Launcher, spawn
from nodewise.cluster.slurm import commands
from nodewise.core.config.sections.cluster import Cluster
from nodewise.errors import UserError


class SrunLauncher(Launcher):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.hosts = commands.allocated_hosts(os.environ["SLURM_JOB_ID"])[: cluster.nodes]
        if len(self.hosts) < cluster.nodes:
            raise UserError(
                f"cluster.nodes is {cluster.nodes}, but the job has {len(self.hosts)} node(s)."
            )

    def start(self, script: Path) -> Iterator[Channel]:
        # Since Slurm 22.05, srun does not inherit the cores that sbatch asked for.
        cpus = self.cluster.cpus_per_node or os.environ.get("SLURM_CPUS_PER_TASK")
        arguments = [
            "srun",
            f"--nodes={len(self.hosts)}",
            f"--ntasks={len(self.hosts)}",
            "--ntasks-per-node=1",
            f"--nodelist={','.join(self.hosts)}",
            *([f"--cpus-per-task={cpus}"] if cpus else []),
            *("--label", "--input=all"),
            # The leader ends the other nodes, once it has heard which failed first.
            "--kill-on-bad-exit=0",
            # Node 0 exports after the others have ended, and some sites limit that wait.
            "--wait=0",
            "--export=ALL",
            "--mpi=none",
        ]
        yield spawn(None, [*arguments, "bash", str(script)])
