"""Sorts a stage's runs into variants and seeds, so that no run counts twice."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from nodewise.analysis.comparison.results import RunResult
from nodewise.analysis.experiment_records import ExperimentRecord, Member
from nodewise.analysis.value_text import value_text


def is_seed(key: str) -> bool:
    return key.rpartition(".")[2] == "seed"


def settings_of(point: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in point.items() if not is_seed(key)}


def canonical(point: Mapping[str, Any]) -> str:
    return json.dumps(point, sort_keys=True)


def point_text(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in point.items())


@dataclass
class Group:
    """A variant at one stage: the runs that differ only in their seeds."""

    point: dict[str, Any]
    label: str
    # Runs that go on from one seeded run are not independent, and together count as one seed.
    by_seed: dict[str, list[RunResult]] = field(default_factory=dict)

    @property
    def runs(self) -> list[RunResult]:
        return [run for runs in self.by_seed.values() for run in runs]

    def values(self, metric: str) -> dict[str, float]:
        """The trained models', by seed."""
        return self._by_seed(lambda run: run.trained.metrics.get(metric))

    def gains(self, metric: str) -> dict[str, float]:
        def gain(run: RunResult) -> float | None:
            before, after = run.base.metrics.get(metric), run.trained.metrics.get(metric)
            return None if before is None or after is None else after - before

        return self._by_seed(gain)

    def _by_seed(self, measure: Callable[[RunResult], float | None]) -> dict[str, float]:
        found = {
            seed: [value for value in map(measure, runs) if value is not None]
            for seed, runs in self.by_seed.items()
        }
        return {seed: fmean(values) for seed, values in found.items() if values}


def groups_of(
    record: ExperimentRecord, stage: str, results: Mapping[str, RunResult]
) -> list[Group]:
    """`results` is by folder. A variant without any has its group all the same."""
    members = {member.folder: member for member in record.members}
    own = [member for member in members.values() if member.stage == stage]
    keys = [
        key
        for key in record.keys
        if not is_seed(key) and len({canonical({key: m.point.get(key)}) for m in own}) > 1
    ]
    seeded = {each for each in record.stages if _has_several_seeds(record, each)}
    groups: dict[str, Group] = {}
    for member in own:
        point = settings_of(member.point)
        shown = {key.removeprefix(f"stages.{stage}."): point[key] for key in keys if key in point}
        # Both `train.lr` and the stage's own may vary, and then need their whole names.
        if len(shown) < sum(key in point for key in keys):
            shown = {key: point[key] for key in keys if key in point}
        group = groups.setdefault(canonical(point), Group(point, point_text(shown) or stage))
        if member.folder in results:
            seeds = (_seeds(run) for run in _lineage(member, members) if run.stage in seeded)
            group.by_seed.setdefault(canonical(next(seeds, {})), []).append(results[member.folder])
    return list(groups.values())


def unrepeated_stage(record: ExperimentRecord, stage: str) -> str | None:
    """An earlier stage at which the variants already differ, and which had a single seed.

    Its luck is in every later run, so later seeds cannot tell that luck from the settings.
    """
    for earlier in record.stages[: record.stages.index(stage)]:
        if _has_several_seeds(record, earlier):
            return None
        if sum(member.stage == earlier for member in record.members) > 1:
            return earlier
    return None


def _has_several_seeds(record: ExperimentRecord, stage: str) -> bool:
    return len({canonical(_seeds(run)) for run in record.members if run.stage == stage}) > 1


def _seeds(member: Member) -> dict[str, Any]:
    return {key: value for key, value in member.point.items() if is_seed(key)}


def _lineage(member: Member, members: Mapping[str, Member]) -> Iterator[Member]:
    """From the first stage's run to this one."""
    if member.parent and member.parent in members:
        yield from _lineage(members[member.parent], members)
    yield member
