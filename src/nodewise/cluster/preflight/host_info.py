"""What a node finds out about its own host, without importing torch."""

import ast
import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import shutil
import socket
import sysconfig
import tempfile
from pathlib import Path

import psutil

from nodewise.cluster.accelerators import ACCELERATORS
from nodewise.cluster.preflight.probe import Beacon
from nodewise.core.specs.files import Spec

NEEDED_PACKAGES = (
    *("torch", "megatron-core", "transformers", "tokenizers"),
    *("numpy", "pyarrow", "webencodings"),
)
_OTHER_PACKAGES = ("triton", "math-verify", "torch-npu")
_SETTING = re.compile(r"(NCCL|GLOO|HCCL)_(SOCKET_IFNAME|SOCKET_FAMILY|IB_HCA|IB_DISABLE|IF_IP)")


class Interface(Spec):
    name: str
    # IPv4 addresses come first, which is the order in which NCCL and gloo find them.
    addresses: list[str]
    is_up: bool = True
    megabits: int = 0


class RdmaPort(Spec):
    device: str
    port: int
    is_infiniband: bool
    gigabits: float


class HostInfo(Spec):
    name: str
    port: int = 0
    beacon: str = ""
    interfaces: list[Interface] = []
    rdma: list[RdmaPort] = []
    # The network variables and the visible devices, as the ranks would find them.
    settings: dict[str, str] = {}
    # The version of each package and of Python. It is None for a package that is not installed.
    packages: dict[str, str | None] = {}
    # The newest CUDA that the driver runs, and the one that torch was built for.
    driver_cuda: str | None = None
    torch_cuda: str | None = None
    # What Triton lacks in order to compile kernels, if anything.
    compiler_lacks: str | None = None
    unreadable: list[str] = []
    unwritable: str | None = None
    # Why another framework's trainer could not start.
    engine_fault: str | None = None


def collect_host_info(
    beacon: Beacon, inputs: list[str], output: Path, accelerator: str
) -> HostInfo:
    states, families = psutil.net_if_stats(), (socket.AF_INET, socket.AF_INET6)
    interfaces = [
        Interface(
            name=name,
            addresses=[a.address.partition("%")[0] for a in found if a.family in families],
            is_up=name not in states or states[name].isup,
            megabits=states[name].speed if name in states else 0,
        )
        for name, found in psutil.net_if_addrs().items()
    ]
    visible = ACCELERATORS[accelerator].visible_devices
    return HostInfo(
        name=socket.gethostname(),
        port=beacon.port,
        beacon=beacon.name,
        interfaces=interfaces,
        rdma=rdma_ports(Path("/sys/class/infiniband")),
        settings={
            n: v for n, v in os.environ.items() if n == visible or (v and _SETTING.fullmatch(n))
        },
        packages={"python": platform.python_version()}
        | {name: _version(name) for name in (*NEEDED_PACKAGES, *_OTHER_PACKAGES)},
        driver_cuda=_driver_cuda() if accelerator == "cuda" else None,
        torch_cuda=_torch_cuda(),
        compiler_lacks=_compiler_lacks(),
        unreadable=[path for path in inputs if not os.access(path, os.R_OK)],
        unwritable=_why_unwritable(output),
    )


def rdma_ports(root: Path) -> list[RdmaPort]:
    """The active RDMA ports, from a folder laid out as /sys/class/infiniband."""
    found = []
    for port in sorted(root.glob("*/ports/*")):
        with contextlib.suppress(OSError, ValueError, IndexError):
            state, layer, rate = (
                (port / name).read_text() for name in ("state", "link_layer", "rate")
            )
            if state.split()[-1] == "ACTIVE":
                speed = {"is_infiniband": "InfiniBand" in layer, "gigabits": rate.split()[0]}
                found.append(
                    RdmaPort.model_validate({"device": port.parts[-3], "port": port.name, **speed})
                )
    return found


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver_cuda() -> str | None:
    number = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None


def _torch_cuda() -> str | None:
    with contextlib.suppress(OSError, importlib.metadata.PackageNotFoundError):
        text = importlib.metadata.distribution("torch").locate_file("torch/version.py").read_text()
        if found := re.search(r"(?m)^cuda\b.*= *(.*)$", text):
            return ast.literal_eval(found[1])
    return None


def _compiler_lacks() -> str | None:
    if not any(map(shutil.which, filter(None, (os.environ.get("CC"), "gcc", "clang")))):
        return "a C compiler"
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else "Python's headers"


def _why_unwritable(folder: Path) -> str | None:
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".", buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return f"{folder}: {error.strerror}"
    return None
