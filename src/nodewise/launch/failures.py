"""Finds the failure that came first, among the many that one failure causes on other ranks."""

import os
import re
import signal
import socket
import time
import traceback
import uuid
from pathlib import Path
from typing import Literal

from nodewise.errors import NodewiseError, UserError
from nodewise.specs import Spec
from nodewise.storage.files import write_text

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|(can't|cannot) allocate memory|bad_alloc|ALLOC_FAILED",
    re.IGNORECASE,
)
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset|was likely closed)|Broken pipe|ncclRemoteError|remote process exited"
    r"|Failed to recv|Socket closed|Read error|DistNetworkError"
)


class Failure(Spec):
    # An `echo` is a rank noticing that another has failed.
    kind: Literal["user", "out_of_memory", "error", "echo"]
    message: str
    host: str
    node: int
    rank: int | None
    time: float


class LaunchFailed(NodewiseError):
    def __init__(self, failure: Failure, log: Path) -> None:
        who = f"rank {failure.rank}" if failure.rank is not None else f"node {failure.node}"
        text = f"{who} on {failure.host} failed: {failure.message}"
        if failure.kind == "out_of_memory":
            text += (
                "\nOut of memory. Lower train.micro_batch_size, set parallel.recompute, or raise"
                " parallel.tensor or parallel.pipeline."
            )
        super().__init__(f"{failure.message if failure.kind == 'user' else text}\nLog: {log}")
        self.failure = failure
        self.exit_status = 2 if failure.kind == "user" else 1


def from_exception(error: BaseException) -> Failure:
    described = "".join(traceback.format_exception_only(error)).strip()
    kind: Literal["user", "out_of_memory", "error", "echo"] = "error"
    if isinstance(error, UserError):
        kind = "user"
    elif _OUT_OF_MEMORY.search(described):
        kind = "out_of_memory"
    elif _PEER_IS_GONE.search(described):
        kind = "echo"
    rank = os.environ.get("RANK")
    return Failure(
        kind=kind,
        message=str(error) if isinstance(error, NodewiseError) else described[-2000:],
        host=socket.gethostname(),
        node=int(os.environ.get("NODE_RANK", 0)),
        rank=int(rank) if rank else None,
        time=time.time(),
    )


def from_exit(status: int, node: int, rank: int, last_output: str) -> Failure:
    """For a rank that died without saying why. The kernel's OOM killer sends SIGKILL."""
    killed = status == -signal.SIGKILL
    how = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
    why = ", most likely for lack of host memory; see cluster.mem" if killed else ""
    return Failure(
        kind="out_of_memory" if killed or _OUT_OF_MEMORY.search(last_output) else "error",
        message=f"{how}{why}. Its last output:\n{last_output}",
        host=socket.gethostname(),
        node=node,
        rank=rank,
        time=time.time(),
    )


def record(folder: Path, failure: Failure) -> None:
    write_text(folder / f"failure-{uuid.uuid4().hex}.json", failure.model_dump_json())


def recorded(folder: Path) -> list[Failure]:
    """The real cause first."""
    files = folder.glob("failure-*.json")
    found = [Failure.model_validate_json(file.read_text(encoding="utf-8")) for file in files]
    return sorted(found, key=lambda failure: (failure.kind == "echo", failure.time))
