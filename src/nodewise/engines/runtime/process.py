"""A program of the engine's environment, whose output passes through this rank."""

import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from nodewise.core.process_signals import die_with_parent

_TICK_S, _DRAIN_S = 0.5, 2
# These trainers report to nobody, and start no launcher of their own.
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "PYTHONUNBUFFERED": "1"}


def with_environment_on_path(python: str, variables: dict[str, str]) -> dict[str, str]:
    """Puts the `bin` of the trainer's venv or conda environment first on PATH.

    Trainers compile with the `python3` and `ninja` on PATH, which must be their environment's. A
    system's own folder is not put first, where it would hide the compilers of a site's modules.
    """
    path = variables.get("PATH", os.defpath)
    own, found = (Path(shutil.which(name, path=path) or name) for name in (python, "python3"))
    folder = own.absolute().parent
    is_environment = any((folder.parent / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
    if not is_environment or found.parent == folder:
        return variables
    return variables | {"PATH": f"{folder}{os.pathsep}{path}"}


class EngineProcess:
    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        def prepare() -> None:
            die_with_parent()
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)

        self._process = subprocess.Popen(
            command,
            env=_QUIET | with_environment_on_path(command[0], variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Text mode also ends a line at the carriage return of a progress bar.
            text=True,
            errors="replace",
            preexec_fn=prepare,
        )
        self._lines = queue.SimpleQueue[str | None]()
        threading.Thread(target=self._relay_output, daemon=True).start()

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def lines(self) -> Iterator[str | None]:
        """Yields output lines until the process ends, and None whenever it is briefly silent."""
        while True:
            has_ended = self.status is not None
            try:
                line = self._lines.get(timeout=_DRAIN_S if has_ended else _TICK_S)
            except queue.Empty:
                # The process's children may keep the pipe open.
                if has_ended:
                    return
                yield None
                continue
            if line is None:
                self._process.wait()
                return
            yield line

    def _relay_output(self) -> None:
        for line in self._process.stdout or ():
            if line.strip():
                sys.stdout.write(line)
                self._lines.put(line)
        self._lines.put(None)
