"""The leader's part in the preflight: it asks the nodes, and decides their ranks' variables."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from nodewise.cluster.accelerators import ACCELERATORS
from nodewise.cluster.agent.protocol import Message
from nodewise.cluster.nodes import Nodes
from nodewise.cluster.preflight.host_info import HostInfo
from nodewise.cluster.preflight.hosts import check_hosts
from nodewise.cluster.preflight.network import Network, candidates
from nodewise.cluster.preflight.rdma import rdma_variables
from nodewise.core.config.sections.cluster import Cluster
from nodewise.core.specs.tasks import DoctorTask, Task, TrainTask

# In a larger job, a node probes only the first node and its next few neighbours.
_PEERS = 8


class Preflight(NamedTuple):
    hosts: list[HostInfo]
    variables: list[dict[str, str]]
    warnings: list[str]
    seconds: float

    def record(self) -> dict[str, Any]:
        hosts = [
            host.model_dump(exclude={"beacon", "unreadable", "unwritable"}) | {"chosen": chosen}
            for host, chosen in zip(self.hosts, self.variables, strict=True)
        ]
        return {
            "format_version": 1,
            "seconds": self.seconds,
            "warnings": self.warnings,
            "hosts": hosts,
        }


def run_preflight(nodes: Nodes, task: Task, cluster: Cluster, on_loopback: bool) -> Preflight:
    started, kind = time.perf_counter(), ACCELERATORS[cluster.accelerator]
    paths: dict[str, Any] = {"inputs": list(map(str, task.inputs)), "output": str(task.output)}
    if isinstance(task, TrainTask | DoctorTask) and not task.run.is_mcore:
        paths["engine"] = {
            "name": task.run.config.train.engine,
            **task.run.config.engine.model_dump(include={"python", "entry"}),
        }
    replies = _ask_all_nodes(
        nodes, "survey", on_loopback=on_loopback, accelerator=cluster.accelerator, **paths
    )
    hosts = list(map(HostInfo.model_validate, replies))
    if task.kind in ("preprocess", "convert", "task_data"):
        # These run alone, on a host that need not have the training nodes' interfaces.
        hosts = [host.model_copy(update={"settings": {}}) for host in hosts]
    warnings = check_hosts(hosts, cluster.accelerator)
    network = Network(hosts, [{}] * len(hosts) if on_loopback else _probe(nodes, hosts))
    variables = [network.variables(node, kind) for node in range(len(hosts))]
    if on_loopback:
        variables = [own | {"MASTER_ADDR": "127.0.0.1"} for own in variables]
    elif kind.rdma_ports:
        ports, about_rdma = rdma_variables(hosts, kind.rdma_ports)
        variables = [own | more for own, more in zip(variables, ports, strict=True)]
        warnings += about_rdma
    for host, own, count in zip(hosts, variables, cluster.ranks_per_node, strict=True):
        # Slurm names the devices of a `gpu` GRES itself, but of no other.
        if kind.gres not in (None, "gpu") and kind.visible_devices not in host.settings:
            own[kind.visible_devices] = ",".join(map(str, range(count)))
    return Preflight(hosts, variables, warnings, round(time.perf_counter() - started, 3))


def _ask_all_nodes(nodes: Nodes, kind: str, **fields: object) -> list[Message]:
    nodes.broadcast(kind, **fields)
    replies: dict[int, Message] = {}
    while len(replies) < len(nodes.hosts):
        replies |= {node: m for node, m in nodes.poll() if m.pop("kind") == kind}
    return [replies[node] for node in range(len(nodes.hosts))]


def _probe(nodes: Nodes, hosts: Sequence[HostInfo]) -> list[dict[str, str]]:
    count = len(hosts)
    peers = [{0, *((n + step) % count for step in range(_PEERS))} - {n} for n in range(count)]
    calls = [
        [(p, address) for p in sorted(own) for address in candidates(hosts[p])] for own in peers
    ]
    targets = [[(address, hosts[p].port, hosts[p].beacon) for p, address in own] for own in calls]
    errors: list[dict[str, str]] = [{} for _ in hosts]
    for caller, own, reply in zip(
        hosts, calls, _ask_all_nodes(nodes, "probe", targets=targets), strict=True
    ):
        for (peer, address), error in zip(own, reply["errors"], strict=True):
            if error and address in candidates(caller):
                errors[peer].setdefault(address, f"as {caller.name} itself has")
            elif error:
                errors[peer].setdefault(address, f"which {caller.name} cannot reach ({error})")
    return errors
