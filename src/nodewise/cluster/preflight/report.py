"""What `nodewise doctor` prints."""

from nodewise.cluster.accelerators import GLOO_INTERFACE
from nodewise.core.storage.files import read_json
from nodewise.core.storage.run_folder import RunFolder


def doctor_report(folder: RunFolder) -> str:
    preflight, links = read_json(folder.preflight), read_json(folder.links)
    first, lines = preflight["hosts"][0], []
    for host in preflight["hosts"]:
        devices = [rank["device"] for rank in links["ranks"] if rank["host"] == host["name"]]
        interface = (host["settings"] | host["chosen"])[GLOO_INTERFACE]
        ports = ", ".join(f"{port['device']}:{port['port']}" for port in host["rdma"]) or "none"
        driver = f"; driver for CUDA {host['driver_cuda']}" if host["driver_cuda"] else ""
        triton = f"lacks {host['compiler_lacks']}" if host["compiler_lacks"] else "can compile"
        lines.append(
            f"{host['name']}: {len(devices)} x {devices[0]}; interface {interface}; RDMA {ports}"
            f"{driver}; Triton {triton}"
        )
    lines.append(
        ", ".join(f"{name} {version}" for name, version in first["packages"].items() if version)
    )
    lines += [
        f"{name} parallel, {len(link['ranks'])} ranks: {1e6 * link['latency_s']:,.0f} us,"
        f" {link['bus_gb_per_s']:.3g} GB/s"
        for name, link in links["groups"].items()
    ]
    count = len(preflight["warnings"] + links["warnings"])
    return "\n".join([*lines, f"Ready to train{f', with {count} warning(s)' if count else ''}."])
