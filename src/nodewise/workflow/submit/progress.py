"""The progress line. It reads only files, so it works wherever the job runs."""

import contextlib
import datetime
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from nodewise.core.storage.files import last_lines
from nodewise.core.storage.run_folder import format_main_metric
from nodewise.data.rewards.zero_advantage import missing_signal
from nodewise.workflow.jobs.status import Status, read_statuses

_POLL_S = 0.5
# Without a terminal each update is a line of its own, so there are fewer.
_LOG_EVERY_S = 15
_STEPS_AVERAGED = 20


def describe(status: Status) -> str:
    if status.metrics is None:
        return status.doing
    prefix = f"{status.doing}: " if status.doing else ""
    lines = last_lines(status.metrics, needs=["time", "timing_s/step"])
    recent = [s for s in lines if s["step"] > status.after and {"train/loss", "reward/mean"} & {*s}]
    if not recent:
        return f"{prefix}starting ranks" + (
            "" if prefix or status.after else ", evaluating the base model"
        )
    recent, last = recent[-_STEPS_AVERAGED:], recent[-1]
    pace = last["timing_s/step"]
    if len(recent) > 1:
        pace = (last["time"] - recent[0]["time"]) / (len(recent) - 1)
    left = f"{datetime.timedelta(seconds=round(pace * (status.steps - last['step'])))} left"
    if last["step"] == status.steps and not prefix:
        left = "evaluating and exporting"
    return (
        f"{prefix}step {last['step']}/{status.steps}  {format_main_metric(last)}"
        f"  {last.get('perf/tokens_per_s', 0):,.0f} tok/s  {left}"
    )


class _Display:
    def __init__(self, submission: Path, idle: str) -> None:
        self._submission, self._idle = submission, idle
        self._noted: set[str] = set()
        self._line, self._shown_at = "", 0.0
        self._live = sys.stderr.isatty()

    def update(self) -> None:
        statuses = read_statuses(self._submission)
        no_signal = (missing_signal(last_lines(s.metrics)) for s in statuses if s.metrics)
        warnings = [f"Warning: {text}." for text in no_signal if text]
        for note in [note for status in statuses for note in status.notes] + warnings:
            if note not in self._noted:
                self._noted.add(note)
                self.write(f"{note}\n")
        active = [describe(status) for status in statuses if not status.ended]
        line = "; ".join(active) or self._idle
        if self._live:
            self.write(line[: shutil.get_terminal_size().columns - 1])
        elif active and line != self._line:
            counting = " tok/s " in line and " tok/s " in self._line and line.endswith("left")
            if not counting or time.monotonic() - self._shown_at > _LOG_EVERY_S:
                self._line, self._shown_at = line, time.monotonic()
                self.write(f"{line}\n")

    def write(self, text: str) -> None:
        # The cursor returns to the start, so that other output overwrites the line.
        sys.stderr.write(f"\r\x1b[K{text}\r" if self._live else text)
        sys.stderr.flush()


@contextlib.contextmanager
def showing_progress(submission: Path, idle: str) -> Iterator[None]:
    """`idle` is what the line says while no job is running."""
    display, done = _Display(submission, idle), threading.Event()

    def follow() -> None:
        while not done.wait(_POLL_S):
            # A file that a job replaces at this moment can be stale for an NFS client.
            with contextlib.suppress(OSError, ValueError):
                display.update()

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(OSError):
            display.update()
            display.write("")
