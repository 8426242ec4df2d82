"""Launches over SSH on a list of hosts, which may or may not share a disk with this one."""

import contextlib
import functools
import itertools
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nodewise.cluster.launchers.base import Channel, Launcher, spawn
from nodewise.cluster.launchers.copy_back import copy_back_results, not_copied_back
from nodewise.cluster.launchers.remote import HostUnreachable, RemoteHost
from nodewise.cluster.limits import COMMANDS_AT_ONCE
from nodewise.core import entry_points
from nodewise.core.config.sections.cluster import Cluster
from nodewise.core.specs.tasks import DoctorTask, Task, TrainTask
from nodewise.core.storage.files import write_json
from nodewise.core.storage.run_folder import RunFolder
from nodewise.data.shards.spans import read_links
from nodewise.errors import UserError
from nodewise.models.checkpoints import folders

_COPIES_AT_ONCE = 8
_PATHS_IN_A_COMMAND = 1000
# The first host to run this gives its disk an id. Hosts that share the disk read the same id.
_GET_DISK_ID = (
    'mkdir -p "$1" && { ln -sn "$2" "$1/disk" 2>/dev/null; printf %s "$(readlink "$1/disk")"; }'
)
# Kills an agent that is frozen or cut off. It is found by the launch folder in its command line.
_KILL_AGENT = f"""for p in /proc/[0-9]*; do
    grep -qzxF -e {entry_points.AGENT} -e {entry_points.FIRST_AGENT} "$p/cmdline" &&
        grep -qzxF "$1" "$p/cmdline" && kill -9 "${{p#/proc/}}"
done 2>/dev/null; true"""


class SshLauncher(Launcher):
    def __init__(self, cluster: Cluster, folders: Sequence[Path] = ()) -> None:
        super().__init__(cluster, folders)
        self.hosts = cluster.hosts[: cluster.nodes]
        self._remotes = [RemoteHost(host, cluster.ssh_args) for host in self.hosts]
        self._disks: list[str] = []
        self._task: TrainTask | DoctorTask | None = None
        self._copier = ThreadPoolExecutor(1, "gather")
        self._copying: Future[None] | None = None
        self._has_warned = False

    def prepare(self, task: Task, files: list[Path]) -> dict[int, Path]:
        launch = files[-1].parent
        (launch / "disk").symlink_to(here := uuid.uuid4().hex)
        with ThreadPoolExecutor(COMMANDS_AT_ONCE) as threads:
            self._disks = list(
                threads.map(
                    lambda r: r.run_shell(_GET_DISK_ID, launch, uuid.uuid4().hex), self._remotes
                )
            )
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            # Of the hosts that share a disk, one is enough to copy to.
            unshared = {d: r for d, r in zip(self._disks, self._remotes, strict=True) if d != here}
            if unshared and isinstance(task, TrainTask) and task.handover:
                raise UserError(
                    f"{next(iter(unshared.values())).host} cannot see {task.output}. Only the mcore"
                    " engine runs on hosts that share no disk."
                )
            list(threads.map(functools.partial(_push_inputs, task, files), unshared.values()))
        if not isinstance(task, TrainTask | DoctorTask):
            return {}
        self._task = task if self._disks[0] != here else None
        shutil.rmtree(RunFolder(task.output).copied_back, ignore_errors=True)
        if self._task:
            write_json(RunFolder(task.output).copy_back_pending, self.hosts[0])
        remote_folder = RunFolder(task.run.folder).remote_folder
        return {node: remote_folder for node, disk in enumerate(self._disks) if disk != here}

    def start(self, script: Path) -> Iterator[Channel]:
        for node, remote in enumerate(self._remotes):
            after = functools.partial(_kill_agent, remote, script.parent)
            yield spawn(node, remote.command("bash", script, str(node)), after, on_socket=True)

    def variables(self, node: int) -> dict[str, str]:
        return {"NODEWISE_DISK": self._disks[node]}

    def start_copy_back(self, warn: Callable[[str], None]) -> None:
        if self._task is None or (self._copying and not self._copying.done()):
            return
        if self._copying and self._copying.exception() and not self._has_warned:
            self._has_warned = True
            warn(
                f"Warning: the newest results are on {self.hosts[0]} only, and will be fetched"
                f" again: {self._copying.exception()}"
            )
        self._copying = self._copier.submit(copy_back_results, self._remotes[0], self._task.run)

    def finish_copy_back(self) -> None:
        if self._task is None:
            return
        try:
            self._copier.submit(copy_back_results, self._remotes[0], self._task.run).result()
        except HostUnreachable as error:
            raise not_copied_back(self.hosts[0], error) from None
        RunFolder(self._task.output).copy_back_pending.unlink()


def _push_inputs(task: Task, files: list[Path], remote: RemoteHost) -> None:
    remote.push([*files, *task.inputs])
    shards = [link.folder for path in task.inputs for link in read_links(path)]
    for some in itertools.batched(dict.fromkeys(shards), _PATHS_IN_A_COMMAND):
        remote.push(some)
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
