"""Runs a task on its nodes, and turns any failure into one error that names the first cause."""

import contextlib
import importlib.util
import sys
import tempfile
from pathlib import Path
from secrets import token_hex

from nodewise.cluster.launch_paths import Places
from nodewise.cluster.launchers.base import Launcher, Local
from nodewise.cluster.launchers.env import Platform
from nodewise.cluster.launchers.remote import Unreachable
from nodewise.cluster.launchers.srun import Srun
from nodewise.cluster.launchers.ssh import Ssh
from nodewise.cluster.node_script import node_script
from nodewise.cluster.nodes import Nodes
from nodewise.cluster.preflight.run import run_preflight
from nodewise.cluster.supervise import Attendant, supervise
from nodewise.core.config.secrets import Secrets
from nodewise.core.config.sections.cluster import Cluster
from nodewise.core.specs.tasks import Task
from nodewise.core.storage.files import PRIVATE, write_json, write_text
from nodewise.errors import NodewiseError

LAUNCHERS: dict[str, type[Launcher]] = {"local": Local, "slurm": Srun, "ssh": Ssh, "env": Platform}


def launch(
    task: Task, cluster: Cluster, places: Places, logs: Path, attendant: Attendant | None = None
) -> None:
    """Each node's log is `logs` with its number added."""
    secrets = Secrets(cluster.env, cluster.setup)
    try:
        _launch(task, cluster, places, logs, attendant or Attendant(), secrets)
    except NodewiseError as error:
        error.args = (secrets.hide(str(error)),)
        raise


def launch_alone(
    task: Task, cluster: Cluster, places: Places, logs: Path, attendant: Attendant
) -> None:
    """As one CPU rank, on this host."""
    alone = {"nodes": 1, "devices_per_node": 1, "cpus_per_node": None}
    # The hosts' environment need not exist here.
    uses_ours = cluster.hosts and importlib.util.find_spec("torch")
    here: dict[str, object] = (
        {"python": sys.executable, "setup": [], "image": None} if uses_ours else {}
    )
    local = cluster.model_copy(update=alone | here | {"accelerator": "cpu", "launcher": "local"})
    launch(task, local, places, logs, attendant)


def _launch(
    task: Task, cluster: Cluster, places: Places, logs: Path, attendant: Attendant, secrets: Secrets
) -> None:
    launcher = LAUNCHERS[cluster.launcher](cluster)
    for needed in (places.work, logs.parent, task.output):
        needed.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{task.kind}-", dir=places.work))
    used = [places.cache, task.output, *(path.parent for path in task.inputs)]
    outermost = sorted({p for p in used if not any(other in p.parents for other in used)})
    script = folder / "node.sh"
    write_text(script, node_script(cluster, places, folder, outermost), PRIVATE)
    stand_ins = launcher.prepare(task, [places.code, script])
    nodes = Nodes(launcher.hosts, logs, secrets, attendant.tick)
    try:
        _join(launcher, script, nodes)
        preflight = run_preflight(nodes, task, cluster, launcher.is_one_host or cluster.nodes == 1)
        if task.kind in ("train", "doctor"):
            write_json(task.output / "preflight.json", preflight.record())
        for warning in preflight.warnings:
            attendant.note(f"Warning: {warning}.")
        nodes.tell(
            "start",
            task=task.model_dump(mode="json"),
            stand_ins={node: str(path) for node, path in stand_ins.items()},
            ranks_per_node=cluster.ranks_per_node,
            cpus_per_node=cluster.cpus_per_node,
            token=token_hex(),
            variables=[own | launcher.variables(n) for n, own in enumerate(preflight.variables)],
        )
        supervise(nodes, cluster, attendant, lambda: launcher.gather_meanwhile(attendant.note))
    except BaseException:
        nodes.close()
        with contextlib.suppress(Unreachable):
            launcher.gather()
        raise
    nodes.close()
    launcher.gather()


def _join(launcher: Launcher, script: Path, nodes: Nodes) -> None:
    links, seconds = launcher.start(script), launcher.cluster.join_timeout
    nodes.silence = min(nodes.silence, launcher.cluster.hang_timeout)
    while absent := [node for node in range(len(nodes.hosts)) if node not in nodes.heard]:
        while link := next(links, None):
            nodes.add(link)
        list(nodes.listen())
        if nodes.clock > seconds:
            others = f", nor have {len(absent) - 1} more" if absent[1:] else ""
            text = f"it has not joined within {seconds:g} s (cluster.join_timeout){others}"
            raise nodes.failed(absent[0], "missing", text)
