"""verl's console lines: `step:3 - timing_s/gen:64.4 - timing_s/step:130.2 - …`."""

import itertools
import math
import re
import statistics
import sys
from dataclasses import dataclass

from nodewise.engines.logs.console_log import PAUSES, REMEMBERED, ConsoleLog
from nodewise.engines.verl.settings import VerlConfig

_START = re.compile(r"step:(?<![_/]step:) ?(\d{1,12}) - ")
# Open at the end, because a progress bar can follow the last value with nothing between.
_VALUE = re.compile(
    r" ?(?:np\.\w{1,12}\()?([-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf))", re.IGNORECASE | re.ASCII
)

_LENGTHS = (
    "response_length/mean",
    "response_length/max",
    "response_length/clip_ratio",
    "prompt_length/mean",
)
_NAMES = {
    "actor/pg_loss": "train/loss",
    "actor/grad_norm": "train/grad_norm",
    "actor/lr": "train/lr",
    "perf/total_num_tokens": "train/tokens",
    "perf/mfu/actor": "perf/mfu",
    "mfu/actor": "perf/mfu",
    "perf/throughput": "perf/throughput",
    "perf/max_memory_allocated_gb": "perf/max_memory_allocated_gb",
    "actor/perf/max_memory_allocated_gb": "perf/max_memory_allocated_gb",
    "critic/rewards/mean": "reward/mean",
    **{name: name for name in _LENGTHS},
}
# Timers that follow one another within a step.
_PHASES = {
    *("gen", "gen_max", "reward", "old_log_prob", "ref", "values", "adv", "update_critic"),
    *("update_actor", "update_weights", "sync_rollout_weights", "dump_rollout_generations"),
}
# Timers inside `gen`, beside it or outside the step. Any with a slash in its name is one too.
_DETAILS = {
    *("generate_sequences", "reshard", "tool_calls", "generate_async"),
    *("start_profile", "stop_profile"),
}
# Versions before 0.5 round every figure to three decimals.
_ROUNDING_S = 0.01


@dataclass
class _Line:
    metrics: dict[str, float]
    timers: dict[str, float]

    def phases(self) -> dict[str, float]:
        """The timers that do not overlap. A fork's own count if the step has room for them."""
        known = {name: seconds for name, seconds in self.timers.items() if name in _PHASES}
        # A timer is recorded when it ends, so those inside the step are printed before it.
        others = {
            name: self.timers[name]
            for name in itertools.takewhile(lambda name: name != "step", self.timers)
            if "/" not in name and name not in _DETAILS and name not in PAUSES
        }
        fits = sum((known | others).values()) <= self.timers.get("step", math.inf) + _ROUNDING_S
        return known | others if fits else known

    def unexplained(self) -> float:
        return self.timers["step"] - sum(self.phases().values())

    def seconds_in(self, names: tuple[str, ...]) -> float:
        return sum(self.timers.get(name, 0.0) for name in names)


class VerlReader:
    def __init__(self) -> None:
        self._config = VerlConfig()
        self._lines: dict[int, _Line] = {}
        self._previous: dict[str, float] = {}
        self._saw_step, self._given = False, 0

    @property
    def recognised(self) -> bool:
        return self._saw_step or bool(self._config.settings())

    def read(self, line: str) -> None:
        start = _START.search(line) if "step:" in line else None
        if not start:
            self._config.read(line)
            return
        fields = _fields(line[start.end() :])
        self._saw_step |= any("/" in key for key in fields)
        if not line.endswith("\n"):
            fields = _without_cut(fields, self._previous)
        found, step = _sort_fields(fields), int(start[1])
        if not (found.timers.get("step") or sum(found.phases().values())):
            return
        if "step" in found.timers or "step" not in self._lines.get(step, found).timers:
            self._lines[step], self._previous = found, fields

    def newly_whole(self, has_ended: bool = False) -> list[dict[str, float]]:
        """For a log that is still being written. Only the latest steps are remembered."""
        if max(self._lines, default=0) <= self._given:
            return []
        steps = [step for step in self.finish().steps if step["step"] > self._given]
        self._given = max(self._lines)
        self._lines = dict(sorted(self._lines.items())[-REMEMBERED:])
        return steps

    def finish(self) -> ConsoleLog:
        # Among lines that have the step's time, one without it was cut short by a crash.
        timed = {step: line for step, line in self._lines.items() if line.timers.get("step")}
        inside = _pauses_inside_step(list(timed.values()))
        devices = _measured_devices(list(timed.values())) or self._config.devices()
        settings = self._config.settings()
        steps = [
            {"step": step, **_metrics(line, inside, devices, settings)}
            for step, line in sorted((timed or self._lines).items())
        ]
        return ConsoleLog("verl", steps, devices, settings)


def _fields(text: str) -> dict[str, float]:
    fields = {}
    for field in text.split(" - "):
        key, _, value = field.partition(":")
        if number := _VALUE.match(value):
            fields[key.strip()] = float(number[1])
    return fields


def _without_cut(fields: dict[str, float], previous: dict[str, float]) -> dict[str, float]:
    """What can be trusted of a line with no end: one cut short, or the last of a typed file."""
    last = next(reversed(fields), "")
    if last in list(previous)[:-1]:
        del fields[last]
    line = _sort_fields(fields)
    lost = any(name not in line.timers for name in _sort_fields(previous).phases())
    if "step" not in line.timers:
        return {} if lost else fields
    return {} if line.timers["step"] < max(line.phases().values(), default=0) else fields


def _sort_fields(fields: dict[str, float]) -> _Line:
    line = _Line({}, {})
    for key, value in fields.items():
        group, _, name = key.partition("/")
        if key in _NAMES:
            line.metrics[_NAMES[key]] = value
        elif group in ("timing_s", "timing") and 0 <= value < math.inf:  # 0.1 has `timing/`.
            line.timers[sys.intern(name)] = value
    return line


def _pauses_inside_step(lines: list[_Line]) -> tuple[str, ...]:
    """Which pauses verl's `step` includes: both up to 0.5, then none, or only the save.

    The log names no version, so take the choice that leaves steps with a pause as much
    unexplained time as the others have.
    """
    quiet = [line.unexplained() for line in lines if not line.seconds_in(PAUSES)]
    usual = statistics.median(quiet) if quiet else 0.0
    paused = [(line, line.unexplained()) for line in lines if line.seconds_in(PAUSES)]

    def misfit(inside: tuple[str, ...]) -> float:
        left = [unexplained - line.seconds_in(inside) for line, unexplained in paused]
        impossible = any(seconds < -_ROUNDING_S for seconds in left)
        return math.inf if inside and impossible else sum(abs(s - usual) for s in left)

    return min([(), PAUSES[:1], PAUSES[1:], PAUSES], key=misfit)


def _measured_devices(lines: list[_Line]) -> int | None:
    """The count that verl divided by. Unlike the config's, it includes a separate rollout pool."""
    counts = []
    for line in lines:
        per_device = line.metrics.get("perf/throughput", 0.0) * line.timers["step"]
        count = line.metrics.get("train/tokens", 0.0) / per_device if per_device > 0 else 0.0
        if 0.5 < count < math.inf and abs(count - round(count)) < 0.05:
            counts.append(round(count))
    return statistics.mode(counts) if counts else None


def _metrics(
    line: _Line, inside: tuple[str, ...], devices: int | None, settings: dict[str, int]
) -> dict[str, float]:
    metrics, phases = dict(line.metrics), line.phases()
    printed = line.timers.get("step") or sum(phases.values())
    seconds = printed - line.seconds_in(inside)
    metrics["timing_s/step"] = seconds = seconds if seconds > 0 else printed
    for name, value in line.timers.items():
        if name != "step":
            group = "timing_s" if name in phases or name in PAUSES else "detail"
            metrics[sys.intern(f"{group}/{name}")] = value

    per_device = metrics.pop("perf/throughput", 0.0)
    tokens = (
        metrics.pop("train/tokens", 0.0)
        or per_device * (devices or 0) * printed
        or _tokens_from_lengths(metrics, settings)
    )
    if 0 < tokens < math.inf:
        metrics |= {"train/tokens": tokens, "perf/tokens_per_s": tokens / seconds}
    # Three decimals turn a usual learning rate into zero.
    if metrics.get("train/lr") == 0:
        del metrics["train/lr"]
    # On a device whose peak verl does not know, its MFU is zero or above one.
    if not 0 < metrics.get("perf/mfu", 1) <= 1:
        del metrics["perf/mfu"]
    return metrics


def _tokens_from_lengths(metrics: dict[str, float], settings: dict[str, int]) -> float:
    """For versions before 0.3, which print no count of tokens."""
    if "prompt_length/mean" not in metrics or "response_length/mean" not in metrics:
        return 0.0
    answers = settings.get("train.global_batch_size", 0) * settings.get("grpo.group_size", 0)
    return answers * (metrics["prompt_length/mean"] + metrics["response_length/mean"])
