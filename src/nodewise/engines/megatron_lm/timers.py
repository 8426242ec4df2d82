"""Megatron-LM's nested timers, as phases that do not overlap."""

from typing import NamedTuple


class Span(NamedTuple):
    """A timer's seconds on the fastest rank, if the log shows them, and on the slowest."""

    least: float | None
    most: float


_COMPUTE = ("forward-compute", "backward-compute")
_DATA = "batch-generator"
# The names of several versions; a log has those of one.
_GRADIENT_SYNC = (
    *("all-grads-sync", "grads-all-reduce", "grads-reduce-scatter"),
    *("layernorm-grads-all-reduce", "embedding-grads-all-reduce", "backward-params-all-reduce"),
    *("backward-layernorm-all-reduce", "backward-embedding-all-reduce"),
)


def phases(timers: dict[str, Span], step_s: float) -> dict[str, float]:
    """Phases by the slowest rank, which sets the pace."""
    most = {name: span.most for name, span in timers.items()}
    passes, optimizer = most.get("forward-backward", 0.0), most.get("optimizer", 0.0)
    sync = sum(most.get(name, 0.0) for name in _GRADIENT_SYNC)
    gather = most.get("params-all-gather", 0.0)
    # Up to Core 0.6 the sync follows `forward-backward`; later it is inside. The log names no
    # version, so the sync counts as outside if the step has room for it.
    if passes and step_s - passes - optimizer >= 0.9 * sync:
        passes += sync
    # Since `all-grads-sync` came, the gather is part of `optimizer`.
    nested_gather = min(gather, optimizer) if "all-grads-sync" in most else 0.0

    found, ranks = {}, {}
    if all(name in most for name in _COMPUTE):
        busy = sum(most[name] for name in _COMPUTE)
        # The forward step fetches its own batch.
        data = min(most.get(_DATA, 0.0), most["forward-compute"])
        if _DATA in most:
            found["data"] = data
        found["compute"] = busy - data
        if passes:
            found["wait"] = max(passes - busy, 0.0) + gather
        else:  # Before `forward-backward` existed.
            sends = sum(s for name, s in most.items() if name.endswith(("-send", "-recv")))
            found["wait"] = sends + sync + gather + most.get("backward-gather-model-params", 0.0)
        optimizer -= nested_gather
        ranks = _compute_range(timers, found["compute"])
    elif passes:
        found["passes"] = passes
    if "optimizer" in most:
        found["optimizer"] = optimizer

    # The maxima can be different ranks', and since Core 0.16 a run's second line has the first
    # step's timers in it too.
    total = sum(found.values())
    scale = step_s / total if total > step_s else 1.0
    details = {"detail/grad_sync": sync, "detail/param_gather": gather}
    metrics = {f"timing_s/{name}": seconds for name, seconds in found.items()} | ranks
    metrics |= {name: seconds for name, seconds in details.items() if seconds}
    return {name: seconds * scale for name, seconds in metrics.items()}


def _compute_range(timers: dict[str, Span], most: float) -> dict[str, float]:
    forward, backward = (timers[name].least for name in _COMPUTE)
    if forward is None or backward is None:
        return {}
    least = forward + backward - (timers.get(_DATA, Span(0.0, 0.0)).least or 0.0)
    return {"ranks/compute_max_s": most, "ranks/compute_min_s": min(max(least, 0.0), most)}
