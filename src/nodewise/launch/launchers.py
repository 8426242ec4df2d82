"""The ways to run one script on each node."""

import os
import socket
from pathlib import Path
from typing import NamedTuple, Protocol

from nodewise.config.schema import Cluster
from nodewise.errors import UserError
from nodewise.launch import slurm


class Command(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]


class Launcher(Protocol):
    def master_address(self) -> str:
        """Where the ranks find rank 0."""
        ...

    def commands(self, script: Path, cluster: Cluster) -> list[Command]: ...


class Local:
    """Every node on this host."""

    def master_address(self) -> str:
        return "127.0.0.1"

    def commands(self, script: Path, cluster: Cluster) -> list[Command]:
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_IB_DISABLE": "1"}
        # Under a host id of its own, NCCL lets each pretended node use the same devices.
        return [
            Command(["bash", str(script), str(node)], loopback | {"NCCL_HOSTID": f"node{node}"})
            for node in range(cluster.nodes)
        ]


class Slurm:
    """One task on each node of the allocation that this process runs in."""

    def __init__(self) -> None:
        self._hosts = slurm.allocated_hosts(os.environ["SLURM_JOB_ID"])

    def master_address(self) -> str:
        return slurm.node_address(self._hosts[0])

    def commands(self, script: Path, cluster: Cluster) -> list[Command]:
        if len(self._hosts) < cluster.nodes:
            raise UserError(
                f"cluster.nodes is {cluster.nodes}, but the job has {len(self._hosts)} node(s)."
            )
        # Since Slurm 22.05, srun does not inherit the cores that sbatch asked for.
        cpus = cluster.cpus_per_node or os.environ.get("SLURM_CPUS_PER_TASK")
        arguments = [
            "srun",
            f"--nodes={cluster.nodes}",
            f"--ntasks={cluster.nodes}",
            "--ntasks-per-node=1",
            f"--nodelist={','.join(self._hosts[: cluster.nodes])}",
            *([f"--cpus-per-task={cpus}"] if cpus else []),
            "--kill-on-bad-exit=1",
            # Node 0 exports after the others have ended, and some sites limit that wait.
            "--wait=0",
            "--export=ALL",
            "--mpi=none",
        ]
        return [Command([*arguments, "bash", str(script)], {})]


LAUNCHERS: dict[str, type[Launcher]] = {"local": Local, "slurm": Slurm}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
