"""Chooses the RDMA ports for NCCL, or checks the choice of the site or the user."""

import collections
from collections.abc import Iterator, Sequence

from nodewise.cluster.preflight.adapters import RdmaPort
from nodewise.cluster.preflight.host_info import HostInfo
from nodewise.cluster.preflight.hosts import names_of
from nodewise.cluster.preflight.network import matches
from nodewise.errors import UserError

_SOCKETS = "so all traffic goes over sockets"


def rdma_variables(
    hosts: Sequence[HostInfo], variable: str
) -> tuple[list[dict[str, str]], list[str]]:
    """Returns the RDMA variables for each host, and warnings."""
    warnings = list(_missing_plugin(hosts))
    if all(host.uses_plugin for host in hosts):
        return [{}] * len(hosts), warnings
    if off := [host for host in hosts if host.rdma_switch]:
        # Only a file, or a difference among the hosts, can be news to the user.
        switch = str(off[0].rdma_switch)
        if len(off) < len(hosts) or switch in off[0].setting_files:
            warnings.append(f"{off[0].describe(switch)} is set on {names_of(off)}, {_SOCKETS}")
        return [{} if host.rdma_switch else {"NCCL_IB_DISABLE": "1"} for host in hosts], warnings
    is_infiniband = _common_link_layer(hosts)
    for host in hosts:
        _check_given(host, variable, is_infiniband)
    if is_infiniband is None:
        return _on_sockets(hosts, warnings)
    chosen = [
        {} if variable in host.settings else {variable: _as_list(_best(host, is_infiniband))}
        for host in hosts
    ]
    return chosen, [*warnings, *_mixed_choice(hosts, variable, is_infiniband)]


def _missing_plugin(hosts: Sequence[HostInfo]) -> Iterator[str]:
    if lacking := [host for host in hosts if host.plugin_fault]:
        yield (
            f"NCCL cannot use the {lacking[0].fabric} network on {names_of(lacking)} without the"
            f" aws-ofi-nccl plugin: {lacking[0].plugin_fault}. Load the plugin in cluster.setup"
        )


def _on_sockets(
    hosts: Sequence[HostInfo], warnings: list[str]
) -> tuple[list[dict[str, str]], list[str]]:
    without = [host for host in hosts if not host.usable_ports]
    cause = "some hosts have only InfiniBand and others only RoCE"
    if without:
        cause = f"no RDMA port is active on {names_of(without)}"
        cause += " but for NVSwitch's own" if without[0].rdma else ""
    if bound := [host for host in hosts if host.settings.get("NCCL_NET", "").lower() == "ib"]:
        raise UserError(
            f"{bound[0].describe('NCCL_NET')} cannot work, as {cause}. Use other nodes, or set"
            " NCCL_NET: Socket in cluster.env."
        )
    # Left alone, NCCL would take whatever ports a host has, and fail to connect through them.
    variables = {"NCCL_IB_DISABLE": "1"} if any(host.rdma for host in hosts) else {}
    return [variables] * len(hosts), warnings or [f"{cause}, {_SOCKETS}"]


def _common_link_layer(hosts: Sequence[HostInfo]) -> bool | None:
    """True for InfiniBand, False for RoCE, or None if the hosts have neither in common."""
    infiniband, roce = (min(_total(_best(h, layer)) for h in hosts) for layer in (True, False))
    # Most Ethernet adapters offer RoCE, also where the switches are not set up for it.
    return 2 * infiniband >= roce if infiniband or roce else None


def _best(host: HostInfo, is_infiniband: bool) -> list[RdmaPort]:
    """The ports of one speed that carry most together. Others are for management or storage."""
    by_speed = collections.defaultdict(list)
    for port in host.usable_ports:
        if port.is_infiniband == is_infiniband:
            by_speed[port.gigabits].append(port)
    return max(by_speed.values(), key=lambda own: (_total(own), own[0].gigabits), default=[])


def _selected(host: HostInfo, variable: str) -> list[RdmaPort]:
    given = host.settings.get(variable)
    return [port for port in host.rdma if given and matches(given, port.device, port.port)]


def _check_given(host: HostInfo, variable: str, is_infiniband: bool | None) -> None:
    selected = _selected(host, variable)
    if variable not in host.settings or not all(port.is_for_nvswitch for port in selected):
        return
    works = "NCCL_IB_DISABLE=1"
    if is_infiniband is not None:
        works = f"{variable}={_as_list(_best(host, is_infiniband))}"
    fault = f"selects no active RDMA port on {host.name}, so NCCL would fall back to slow sockets"
    if selected:
        fault = f"selects only ports that manage NVSwitch on {host.name}, which reach no other host"
    remedy = "Set that in cluster.env" if variable in host.setting_files else "Or leave it unset"
    raise UserError(f"{host.describe(variable)} {fault}. What works there is {works}. {remedy}.")


def _mixed_choice(hosts: Sequence[HostInfo], variable: str, is_infiniband: bool) -> Iterator[str]:
    """NCCL may well pass over the odd ones, so this is no error."""
    selected = [(host, port) for host in hosts for port in _selected(host, variable)]
    if len({(port.is_infiniband, port.is_for_nvswitch) for _, port in selected}) > 1:
        host = selected[0][0]
        yield (
            f"{host.describe(variable)} selects ports that cannot reach each other, among"
            " InfiniBand, RoCE and NVSwitch's own. If NCCL fails to connect, what works on"
            f" {host.name} is {variable}={_as_list(_best(host, is_infiniband))}"
        )


def _total(ports: Sequence[RdmaPort]) -> float:
    return sum(port.gigabits for port in ports)


def _as_list(ports: Sequence[RdmaPort]) -> str:
    return "=" + ",".join(f"{port.device}:{port.port}" for port in ports)
