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
from nodewise.cluster.gpu_generation import local_capability
from nodewise.cluster.preflight.adapters import (
    Fabric,
    RdmaPort,
    fabric_of,
    rdma_ports,
    why_no_plugin,
)
from nodewise.cluster.preflight.probe import Beacon
from nodewise.cluster.preflight.site_settings import read_settings
from nodewise.core.specs.files import Spec
from nodewise.core.storage.run_folder import RunFolder
from nodewise.core.versions import installed_version

NEEDED_PACKAGES = (
    *("torch", "megatron-core", "transformers", "tokenizers"),
    *("numpy", "pyarrow", "webencodings"),
)
_OTHER_PACKAGES = ("triton", "math-verify", "torch-npu")


class Interface(Spec):
    name: str
    # IPv4 addresses come first, which is the order in which NCCL and gloo find them.
    addresses: list[str]
    is_up: bool = True
    megabits: int = 0


class HostInfo(Spec):
    name: str
    port: int = 0
    beacon: str = ""
    interfaces: list[Interface] = []
    rdma: list[RdmaPort] = []
    fabric: Fabric | None = None
    # Why NCCL's plugin for that fabric does not load.
    plugin_fault: str | None = None
    # The variables that preflight minds, as the ranks would find them, and the file of those that
    # NCCL reads from one.
    settings: dict[str, str] = {}
    setting_files: dict[str, str] = {}
    # The version of each package and of Python. It is None for a package that is not installed.
    packages: dict[str, str | None] = {}
    # The newest CUDA that the driver runs, and the one that torch was built for.
    driver_cuda: str | None = None
    torch_cuda: str | None = None
    compute_capability: float | None = None
    triton_cache: str | None = None
    # What Triton lacks in order to compile kernels, if anything.
    compiler_lacks: str | None = None
    unreadable: list[str] = []
    unwritable: str | None = None
    # Why another framework's trainer could not start.
    engine_fault: str | None = None

    @property
    def usable_ports(self) -> list[RdmaPort]:
        return [port for port in self.rdma if not port.is_for_nvswitch]

    @property
    def uses_plugin(self) -> bool:
        """Whether NCCL will take neither of its own two transports."""
        named = self.settings.get("NCCL_NET", "").lower()
        if named in ("ib", "socket") or self.plugin_fault:
            return False
        return bool(named or self.fabric)

    @property
    def rdma_switch(self) -> str | None:
        """The variable that turns RDMA off, if one does."""
        if self.settings.get("NCCL_NET", "").lower() == "socket":
            return "NCCL_NET"
        is_off = re.match(r"\s*0*[1-9]", self.settings.get("NCCL_IB_DISABLE", ""))
        return "NCCL_IB_DISABLE" if is_off else None

    def describe(self, variable: str) -> str:
        value, file = self.settings[variable], self.setting_files.get(variable)
        shown = value if value.isprintable() and value == value.strip() else repr(value)
        return f"{variable}={shown}" + (f" (from {file})" if file else "")


def collect_host_info(
    beacon: Beacon, inputs: list[str], output: Path, accelerator: str, root: Path = Path("/")
) -> HostInfo:
    """`root` is the folder that holds `sys` and `etc`."""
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
    kind = ACCELERATORS[accelerator]
    settings, files = read_settings(kind, root)
    fabric = fabric_of(root / "sys/class") if kind.library else None
    return HostInfo(
        name=socket.gethostname(),
        port=beacon.port,
        beacon=beacon.name,
        interfaces=interfaces,
        rdma=rdma_ports(root / "sys/class/infiniband"),
        fabric=fabric,
        plugin_fault=fabric and why_no_plugin(str(kind.library), settings.get("NCCL_NET_PLUGIN")),
        settings=settings,
        setting_files=files,
        packages={"python": platform.python_version()}
        | {name: installed_version(name) for name in (*NEEDED_PACKAGES, *_OTHER_PACKAGES)},
        driver_cuda=_driver_cuda() if accelerator == "cuda" else None,
        torch_cuda=_torch_cuda(),
        compute_capability=local_capability() if accelerator == "cuda" else None,
        triton_cache=None if accelerator == "cpu" else _triton_cache(output),
        compiler_lacks=_compiler_lacks(),
        unreadable=[path for path in inputs if not os.access(path, os.R_OK)],
        unwritable=_why_unwritable(output),
    )


def _triton_cache(output: Path) -> str:
    """A folder that no other host compiles into, on this one's own disk if that will do.

    Triton loads libraries from it, so it must be this user's alone, and allow them to run.
    """
    host = socket.gethostname()
    own = Path(tempfile.gettempdir(), f"nodewise-triton-{os.getuid()}-{host}")
    with contextlib.suppress(OSError):
        own.mkdir(mode=0o700, exist_ok=True)
        found = own.lstat()
        is_private = found.st_uid == os.getuid() and not found.st_mode & 0o022
        if is_private and not os.statvfs(own).f_flag & os.ST_NOEXEC:
            return str(own)
    return str(RunFolder(output).work / "triton" / host)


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
