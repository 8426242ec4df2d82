"""A list of hosts with no scheduler, which may or may not share a disk with this one."""

import contextlib
import functools
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nodewise.cluster.launchers.base import Channel, Launcher, spawn
from nodewise.cluster.launchers.copy_back import copy_back_results
from nodewise.cluster.launchers.remote import HostUnreachable, RemoteHost
from nodewise.core import entry_points
from nodewise.core.config.sections.cluster import Cluster
from nodewise.core.specs.tasks import DoctorTask, Task, TrainTask
from nodewise.core.storage.files import write_json
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError
from nodewise.models.checkpoints import folders

_HOSTS_AT_ONCE = 8
# Whichever host comes first names a disk, and those that share it read that name.
_NAME_DISK = (
    'mkdir -p "$1" && { ln -sn "$2" "$1/disk" 2>/dev/null; printf %s "$(readlink "$1/disk")"; }'
)
# An agent that was frozen or cut off is known by its launch's folder.
_KILL_AGENT = f"""for p in /proc/[0-9]*; do
    grep -qzxF -e {entry_points.AGENT} -e {entry_points.FIRST_AGENT} "$p/cmdline" &&
        grep -qzxF "$1" "$p/cmdline" && kill -9 "${{p#/proc/}}"
done 2>/dev/null; true"""


class SshLauncher(Launcher):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.hosts = cluster.hosts[: cluster.nodes]
        self._remotes = [RemoteHost(host, cluster.ssh_args) for host in self.hosts]
        self._disks: list[str] = []
        self._task: TrainTask | DoctorTask | None = None
        self._gatherer = ThreadPoolExecutor(1, "gather")
        self._gathering: Future[None] | None = None
        self._has_warned = False

    def prepare(self, task: Task, files: list[Path]) -> dict[int, Path]:
        launch = files[-1].parent
        (launch / "disk").symlink_to(here := uuid.uuid4().hex)
        with ThreadPoolExecutor(_HOSTS_AT_ONCE) as threads:
            self._disks = list(
                threads.map(
                    lambda r: r.run_shell(_NAME_DISK, launch, uuid.uuid4().hex), self._remotes
                )
            )
            # Of the hosts that share a disk, one is enough to copy to.
            apart = {d: r for d, r in zip(self._disks, self._remotes, strict=True) if d != here}
            if apart and isinstance(task, TrainTask) and task.handover:
                raise UserError(
                    f"{next(iter(apart.values())).host} cannot see {task.output}. Only the mcore"
                    " engine runs on hosts that share no disk."
                )
            list(threads.map(functools.partial(_send, task, files), apart.values()))
        if not isinstance(task, TrainTask | DoctorTask):
            return {}
        self._task = task if self._disks[0] != here else None
        shutil.rmtree(RunFolder(task.output).copied_back, ignore_errors=True)
        if self._task:
            write_json(RunFolder(task.output).copy_back_pending, self.hosts[0])
        stand_in = RunFolder(task.run.folder).remote_folder
        return {node: stand_in for node, disk in enumerate(self._disks) if disk != here}

    def start(self, script: Path) -> Iterator[Channel]:
        for node, remote in enumerate(self._remotes):
            after = functools.partial(_kill_agent, remote, script.parent)
            yield spawn(node, remote.command("bash", script, str(node)), after)

    def variables(self, node: int) -> dict[str, str]:
        return {"NODEWISE_DISK": self._disks[node]}

    def start_copy_back(self, warn: Callable[[str], None]) -> None:
        if self._task is None or (self._gathering and not self._gathering.done()):
            return
        if self._gathering and self._gathering.exception() and not self._has_warned:
            self._has_warned = True
            warn(
                f"Warning: the newest results are on {self.hosts[0]} only, and will be fetched"
                f" again: {self._gathering.exception()}"
            )
        self._gathering = self._gatherer.submit(copy_back_results, self._remotes[0], self._task.run)

    def finish_copy_back(self) -> None:
        if self._task is not None:
            self._gatherer.submit(copy_back_results, self._remotes[0], self._task.run).result()
            RunFolder(self._task.output).copy_back_pending.unlink()


def _send(task: Task, files: list[Path], remote: RemoteHost) -> None:
    remote.push([*files, *task.inputs])
    folder = RunFolder(task.output)
    own = RunFolder(folder.remote_folder)
    remote.run_shell('rm -rf "$1" && mkdir -p "$2"', own.root, own.checkpoints)
    if isinstance(task, TrainTask):
        checkpoint = folders.iteration_folder(folder.checkpoints, task.done)
        state = (folder.provenance, folder.metrics, folder.completions, checkpoint)
        if present := [path for path in state if path.exists()]:
            remote.push(present, folder.root, own.root)


def _kill_agent(remote: RemoteHost, launch: Path) -> None:
    with contextlib.suppress(HostUnreachable):
        remote.run_shell(_KILL_AGENT, launch)
