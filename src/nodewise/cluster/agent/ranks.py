"""The processes of one node's ranks."""

import collections
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from nodewise.cluster import failures
from nodewise.cluster.agent import mailbox
from nodewise.cluster.agent.protocol import Message
from nodewise.cluster.failures import Failure
from nodewise.core import entry_points
from nodewise.core.process_signals import die_with_parent, ignore_stop_signals
from nodewise.core.storage.files import write_json

# Loading, saving and importing count as progress by this much reading or writing.
_PROGRESS_BYTES = 2**18


class _Rank:
    def __init__(
        self, number: int, variables: dict[str, str], keep: list[int], log: Callable[[str], None]
    ) -> None:
        def prepare() -> None:
            die_with_parent()
            ignore_stop_signals()
            # Until the rank can answer it with its stack.
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)

        self.number, self._log = number, log
        self.process = psutil.Popen(
            [sys.executable, "-P", "-u", "-m", entry_points.RANK],
            env=os.environ | variables | {"RANK": str(number)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=keep,
            preexec_fn=prepare,
        )
        self.tail: collections.deque[str] = collections.deque(maxlen=12)
        self.relay = threading.Thread(target=self._copy_output, daemon=True)
        self.frozen_s = 0
        self._below: list[psutil.Process] = []

    def family(self) -> list[psutil.Process]:
        """Another framework's trainer runs below the rank, and has workers of its own."""
        with contextlib.suppress(psutil.Error):
            self._below = self.process.children(recursive=True) or self._below
        return [self.process, *self._below]

    def _copy_output(self) -> None:
        for raw in self.process.stdout or ():
            self.tail.append(line := raw.decode(errors="replace").rstrip())
            self._log(f"[rank {self.number}] {line}")


class Ranks:
    def __init__(
        self,
        node: int,
        order: Message,
        box: Path,
        server: socket.socket,
        log: Callable[[str], None],
    ) -> None:
        """`order` is the leader's start message. Rank 0 takes over `server` for the rendezvous."""
        task, counts = order["task"], order["ranks_per_node"]
        if stand_in := order["stand_ins"].get(str(node)):
            task["run"]["folder"] = stand_in
        write_json(box / mailbox.TASK, task)
        cores, first = len(os.sched_getaffinity(0)), sum(counts[:node])
        threads = max(1, min(cores, order["cpus_per_node"] or cores) // counts[node])
        shared = order["variables"][node] | {
            mailbox.VARIABLE: str(box),
            "NODE_RANK": str(node),
            "WORLD_SIZE": str(sum(counts)),
            "LOCAL_WORLD_SIZE": str(counts[node]),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            "NODEWISE_LAUNCH_TOKEN": order["token"],
            "NODEWISE_STORE_FD": str(server.fileno()),
        }
        self._box, self._log, self._pulse, self._bytes = box, log, 0, 0
        self._ranks = [
            _Rank(n, shared | {"LOCAL_RANK": str(n - first)}, [] if n else [server.fileno()], log)
            for n in range(first, first + counts[node])
        ]
        for rank in self._ranks:
            rank.relay.start()

    def outcome(self) -> list[Failure] | None:
        """None while all that have ended have ended well, and some run."""
        statuses = [rank.process.poll() for rank in self._ranks]
        if None in statuses and not any(statuses):
            return None
        found = list(map(Failure.model_validate_json, mailbox.collect(self._box, "failure")))
        for rank, status in zip(self._ranks, statuses, strict=True):
            if status and rank.number not in {failure.rank for failure in found}:
                rank.relay.join(1)
                found.append(failures.from_exit(status, rank.number, "\n".join(rank.tail)))
        return found

    def progress_report(self) -> Message:
        """Since the last call, which was a second ago."""
        pulses, moved = [path.stat().st_mtime_ns for path in self._box.glob(mailbox.PULSE)], 0
        for rank in self._ranks:
            is_frozen = False
            for process in rank.family():
                # Some sandboxes keep no I/O counters.
                with contextlib.suppress(psutil.Error, AttributeError, ValueError):
                    is_frozen |= process.status() == psutil.STATUS_STOPPED
                    io = process.io_counters()
                    moved += io.read_chars + io.write_chars + io.read_bytes
            rank.frozen_s = rank.frozen_s + 1 if is_frozen else 0
        progressed = sum(pulses) != self._pulse or moved - self._bytes > _PROGRESS_BYTES
        self._pulse, self._bytes = sum(pulses), moved
        return {"progressed": progressed, "frozen_s": max(rank.frozen_s for rank in self._ranks)}

    def stacks(self) -> dict[int, str]:
        running = [rank for rank in self._ranks if rank.process.poll() is None]
        for rank in running:
            with contextlib.suppress(psutil.Error):
                rank.process.send_signal(signal.SIGUSR2)
        time.sleep(0.5)
        files = {rank.number: self._box / f"stack-{rank.number}" for rank in running}
        found = {
            n: file.read_text(errors="replace") if file.exists() else ""
            for n, file in files.items()
        }
        for number, stack in found.items():
            self._log("\n".join(f"[rank {number}] {line}" for line in stack.splitlines()))
        return found

    def kill(self) -> None:
        for process in [process for rank in self._ranks for process in rank.family()]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for rank in self._ranks:
            rank.process.wait()
            rank.relay.join(1)
