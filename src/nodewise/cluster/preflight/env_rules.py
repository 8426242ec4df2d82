"""What is wrong with network variables that a user has set by hand."""

import re
from collections.abc import Iterator

from nodewise.core.config.finding import Finding

_PLACEHOLDER = re.compile(r"[<>{}]|(?i:xx|your|todo|change|fill|name$|^\?+$|\.\.\.)|[^\x00-\x7f]")


def network_findings(name: str, value: str) -> Iterator[Finding]:
    if name.endswith("_SOCKET_IFNAME") and (not value or _PLACEHOLDER.search(value)):
        text = f"{name}={value} is a placeholder, so ranks cannot connect. Leave it to preflight."
        yield Finding("error", text, "cluster.env")
    elif name.endswith("_SOCKET_IFNAME"):
        text = (
            f"{name}={value} is set by hand for all hosts. Where that interface has no routed"
            " address, the first collective hangs or dies. Leave it to preflight, which picks one"
            " for each host."
        )
        yield Finding("warning", text, "cluster.env")
    elif name == "NCCL_IB_HCA":
        text = f"{name} is set by hand, and is wrong where ports differ. See nodewise doctor."
        yield Finding("info", text, "cluster.env")
    elif name in ("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "CUDA_LAUNCH_BLOCKING") and value == "1":
        text = f"{name}=1 is for finding faults, and can slow steps severalfold. Try without it."
        yield Finding("warning", text, "cluster.env")
