"""Chooses the RDMA ports for NCCL, or checks the user's choice."""

from collections.abc import Sequence

from nodewise.cluster.preflight.host_info import HostInfo
from nodewise.cluster.preflight.hosts import format_hosts
from nodewise.cluster.preflight.network import matches
from nodewise.errors import UserError


def rdma_variables(
    hosts: Sequence[HostInfo], variable: str
) -> tuple[list[dict[str, str]], list[str]]:
    """Returns the RDMA variables for each host, and warnings."""
    if any(host.settings.get("NCCL_IB_DISABLE") == "1" for host in hosts):
        return [{}] * len(hosts), []
    for host in hosts:
        given = host.settings.get(variable)
        if given and not any(matches(given, port.device, port.port) for port in host.rdma):
            works = f"{variable}={_fastest(host)}" if host.rdma else "NCCL_IB_DISABLE=1"
            raise UserError(
                f"{variable}={given} selects no active RDMA port on {host.name}, so NCCL would fall"
                f" back to slow sockets. What works there is {works}. Or leave it unset."
            )
    if without := [host.name for host in hosts if not host.rdma]:
        warning = (
            f"no RDMA port is active on {format_hosts(without)}, so all traffic goes over sockets"
        )
        # Hosts that have RDMA cannot talk to those that have none.
        is_mixed = len(without) < len(hosts)
        return [{"NCCL_IB_DISABLE": "1"} if is_mixed else {}] * len(hosts), [warning]
    return [{} if variable in h.settings else {variable: _fastest(h)} for h in hosts], []


def _fastest(host: HostInfo) -> str:
    """The host's fastest ports.

    A slower one is for management or storage, and would set the pace.
    """
    best = max((port.is_infiniband, port.gigabits) for port in host.rdma)
    fastest = (port for port in host.rdma if (port.is_infiniband, port.gigabits) == best)
    return "=" + ",".join(f"{port.device}:{port.port}" for port in fastest)
