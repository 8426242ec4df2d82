"""Stands in for Megatron's `Timers`, which wait for the device at every reading."""

from nodewise.trainer.model.interface import COMPUTE, OPTIMIZER_WAIT
from nodewise.trainer.timers import Clock

# Of Megatron's many timers, the ones that we keep, and the phase that each counts towards.
_PHASES = {
    "forward-compute": COMPUTE,
    "backward-compute": COMPUTE,
    "params-all-gather": OPTIMIZER_WAIT,
}


class Timers:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def __call__(self, name: str, log_level: int | None = None) -> "_Timer":
        return _Timer(self._clock, _PHASES.get(name))


class _Timer:
    def __init__(self, clock: Clock, phase: str | None) -> None:
        self._clock, self._phase = clock, phase

    def start(self, barrier: bool = False) -> None:
        if self._phase:
            self._clock.mark(self._phase)

    stop = start
