"""What every way of running the script on each node has to offer."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nodewise.core.config.sections.cluster import Cluster
from nodewise.core.process_signals import die_with_parent
from nodewise.core.specs.tasks import Task

_ENDING_S = 3


@dataclass
class Channel:
    """The input and output of one node's script. With no `node`, of all, labelled as by srun."""

    node: int | None
    send: IO[bytes]
    receive: IO[bytes]
    # Make sure that nothing of it runs any more. Its input has been closed.
    end: Callable[[], None]


class Launcher:
    # Then the nodes reach each other over loopback.
    is_one_host = False

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.hosts = [f"node {node}" for node in range(cluster.nodes)]

    def prepare(self, task: Task, files: list[Path]) -> dict[int, Path]:
        """Make the files and the task's inputs readable on every node.

        Returns the folder that stands in for the run's on each node that cannot see that.
        """
        return {}

    def start(self, script: Path) -> Iterator[Channel | None]:
        """Yields None while it waits for a node to show up."""
        raise NotImplementedError

    def variables(self, node: int) -> dict[str, str]:
        """For the node's ranks."""
        return {}

    def start_copy_back(self, warn: Callable[[str], None]) -> None:
        """Start to bring the results so far into the run's folder."""

    def finish_copy_back(self) -> None:
        """Bring all results there, now that the ranks have ended."""


class LocalLauncher(Launcher):
    """Every node on this host."""

    is_one_host = True

    def start(self, script: Path) -> Iterator[Channel]:
        return (spawn(n, ["bash", str(script), str(n)]) for n in range(self.cluster.nodes))

    def variables(self, node: int) -> dict[str, str]:
        # Under a host id of its own, NCCL lets each pretended node use the same devices.
        return {"NCCL_HOSTID": f"node{node}"}


def spawn(
    node: int | None, arguments: list[str], after: Callable[[], None] | None = None
) -> Channel:
    """`after` is called if the process had to be killed, or failed."""
    process = subprocess.Popen(
        arguments,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=die_with_parent,
        start_new_session=True,
    )

    def end() -> None:
        # srun must live to pass a kill on to its nodes, which it does when it is terminated.
        for number, seconds in ((0, _ENDING_S), (signal.SIGTERM, 30 if node is None else 0)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.send_signal(number)
                process.wait(seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if process.wait() and after:
            after()

    assert process.stdin and process.stdout
    return Channel(node, process.stdin, process.stdout, end)
