"""Times phases on the device's own timeline, so that measuring them stalls nothing."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: dict[str, list[Any]] = defaultdict(list)

    def mark(self, phase: str) -> None:
        """Start the phase, or end it."""
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks[phase].append(event)
        else:
            self._marks[phase].append(time.perf_counter())

    @contextlib.contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        self.mark(phase)
        yield
        self.mark(phase)

    def read(self) -> dict[str, float]:
        """Wait for the device, and return each phase's seconds since the last reading."""
        if self._on_gpu:
            torch.cuda.synchronize()
        marks, self._marks = self._marks, defaultdict(list)
        return {
            phase: sum(
                start.elapsed_time(end) / 1000 if self._on_gpu else end - start
                for start, end in zip(times[::2], times[1::2], strict=True)
            )
            for phase, times in marks.items()
        }
