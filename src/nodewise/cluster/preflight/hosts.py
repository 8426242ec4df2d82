"""Checks that each host can do its part, and that they are alike."""

import collections
from collections.abc import Sequence

from nodewise.cluster.accelerators import ACCELERATORS
from nodewise.cluster.preflight.host_info import NEEDED_PACKAGES, HostInfo
from nodewise.errors import UserError


def check_hosts(hosts: Sequence[HostInfo], accelerator: str) -> list[str]:
    """Raises if a host cannot run ranks, or the hosts' packages differ. Returns warnings."""
    for host in hosts:
        _check_one(host, accelerator)
    for package in hosts[0].packages:
        versions = collections.defaultdict(list)
        for host in hosts:
            version = host.packages[package] or "none"
            versions[version.rpartition(".")[0] if package == "python" else version].append(
                host.name
            )
        if len(versions) > 1:
            found = "; ".join(
                f"{version} on {format_hosts(own)}" for version, own in versions.items()
            )
            raise UserError(
                f"the hosts differ in {package}: {found}. Install one version on all, or point"
                " cluster.python at an environment that they share."
            )
    warnings = []
    if not ACCELERATORS[accelerator].has_been_run:
        warnings.append(f"nodewise has never been run on {accelerator} hardware; check its results")
    if accelerator != "cpu" and (slow := [host for host in hosts if host.compiler_lacks]):
        warnings.append(
            f"Triton lacks {slow[0].compiler_lacks} on {names_of(slow)}, so training there is"
            " slower"
        )
    return warnings


def format_hosts(hosts: Sequence[str]) -> str:
    return ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if hosts[4:] else "")


def names_of(hosts: Sequence[HostInfo]) -> str:
    return format_hosts([host.name for host in hosts])


def _check_one(host: HostInfo, accelerator: str) -> None:
    if host.unreadable:
        raise UserError(
            f"{host.name} cannot read {host.unreadable[0]}. Inputs, results_dir and cache_dir must"
            " lie on a disk that all nodes share."
        )
    if host.unwritable:
        raise UserError(f"{host.name} cannot write to {host.unwritable}. Change results_dir.")
    if host.engine_fault:
        raise UserError(f"on {host.name}, {host.engine_fault}")
    if missing := [package for package in NEEDED_PACKAGES if not host.packages[package]]:
        raise UserError(
            f"the ranks' Python on {host.name} lacks {', '.join(missing)}. Install a rank set from"
            " envs/ there, or change cluster.python."
        )
    if accelerator == "cuda" and host.driver_cuda:
        # A driver runs any CUDA of its own major version.
        driver, built = (int((v or "0").split(".")[0]) for v in (host.driver_cuda, host.torch_cuda))
        if not built or built > driver:
            raise UserError(
                f"the driver on {host.name} runs CUDA up to {host.driver_cuda}, but torch"
                f" {host.packages['torch']} is built for {host.torch_cuda or 'no CUDA'}. Point"
                " cluster.python at the rank set in envs/ for that driver."
            )
