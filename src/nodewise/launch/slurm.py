"""Questions to Slurm."""

import re
import shutil
import subprocess
from dataclasses import dataclass

from nodewise.config import units
from nodewise.errors import NodewiseError


@dataclass(frozen=True)
class Partition:
    """Sizes are those of its largest node."""

    name: str
    is_default: bool
    max_minutes: int | None
    nodes: int
    cpus: int
    memory_mb: int
    gpus: int


def available() -> bool:
    return shutil.which("sinfo") is not None


def partitions() -> dict[str, Partition]:
    rows: dict[str, list[list[str]]] = {}
    for line in _ask("sinfo", "--noheader", "--exact", "--all", "--format=%P|%l|%D|%c|%m|%G"):
        name, *fields = line.split("|")
        rows.setdefault(name, []).append(fields)
    found = [
        Partition(
            name=name.removesuffix("*"),
            is_default=name.endswith("*"),
            max_minutes=units.minutes(kinds[0][0]) if kinds[0][0][0].isdigit() else None,
            nodes=sum(int(kind[1]) for kind in kinds),
            cpus=max(int(kind[2]) for kind in kinds),
            memory_mb=max(int(kind[3]) for kind in kinds),
            gpus=max(gpu_count(kind[4]) for kind in kinds),
        )
        for name, kinds in rows.items()
    ]
    return {partition.name: partition for partition in found}


def gpu_count(gres: str) -> int:
    """From GRES such as `gpu:h100:8(S:0-1),nic:2`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(e[-1]) if e[-1].isdigit() else 1 for e in entries if e[0] == "gpu")


def allocated_hosts(job: str) -> list[str]:
    """In the order in which `srun` numbers them."""
    (nodes,) = _ask("squeue", "--noheader", f"--jobs={job}", "--format=%N")
    return _ask("scontrol", "show", "hostnames", nodes)


def node_address(node: str) -> str:
    """A node's name in Slurm need not be a host name."""
    return _ask("sinfo", "--noheader", "--all", "--Node", f"--nodes={node}", "--format=%o")[0]


def _ask(*command: str) -> list[str]:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NodewiseError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise NodewiseError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return [line.strip() for line in done.stdout.splitlines() if line.strip()]
