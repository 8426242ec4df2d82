"""A run folder's files, as the MLflow runs that they should become. Needs no MLflow."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nodewise.analysis.lm_eval_scores import MODELS, read_scores
from nodewise.analysis.study_records import Trial, efficiency, read_study, read_trials
from nodewise.analysis.tracking.data_sets import data_sets_of
from nodewise.analysis.tracking.device_use import use_in_run
from nodewise.analysis.tracking.experiments import MEMBER_TAG, Membership, experiment_run
from nodewise.analysis.tracking.names import names_of
from nodewise.analysis.tracking.nodewise_export import exports_in
from nodewise.analysis.tracking.tracked_run import TrackedRun, flatten, shown, written_at
from nodewise.core.storage.files import read_memo
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import DamagedFile

_STATUS = {"COMPLETE": "FINISHED", "FAIL": "FAILED", "PRUNED": "KILLED", "WAITING": "KILLED"}
# An artifact is sent whole at each change, so larger sample answers wait until the job ends.
_RESENT_BYTES = 2**24


def tracked_runs(folder: RunFolder, membership: Membership | None = None) -> list[TrackedRun]:
    """The folder's runs, parents before their children.

    Runs in `earlier/` are included, as they may have steps left to send. What a damaged file
    describes is left out: the command that needs that file names it.
    """
    found = list(experiment_run(folder.root))
    name = membership.name if membership else folder.root.name
    exports = {path: written_at(path) for path in exports_in(folder.root)}
    for each in [*reversed(folder.earlier_runs()), folder]:
        own = list(_run(each, name, exports, is_current=each is folder))
        for stage in ("sweep", "scale"):
            with contextlib.suppress(DamagedFile):
                own += _study(each, stage, name)
        found += [_as_member(run, membership, is_current=each is folder) for run in own]
    # Where `earlier/` holds a part of a run that is current again, the current one counts.
    return list({run.id: run for run in found}.values())


def _as_member(run: TrackedRun, membership: Membership | None, is_current: bool) -> TrackedRun:
    if not membership or run.parent:
        return run
    tags = {**run.tags, **membership.tags} | ({} if is_current else {MEMBER_TAG: "earlier"})
    name = run.name if is_current else f"{run.name} (earlier)"
    return dataclasses.replace(run, name=name, tags=tags)


def _run(
    folder: RunFolder, name: str, exports: dict[Path, int], is_current: bool
) -> Iterator[TrackedRun]:
    state = read_memo(folder.state, _state, None)
    if not state or not folder.config.exists():
        return
    facts, scores = read_memo(folder.provenance, _facts, dict[str, Any]()), []
    with contextlib.suppress(DamagedFile):
        scores = found.scores if (found := read_scores(folder)) else []
    abandoned = state["status"] == "stopped" or (state["status"] == "running" and not is_current)
    has_ended = abandoned or state["status"] != "running"
    # A running job's hours change all the time, and each change would send its artifacts again.
    use = use_in_run(folder) if has_ended else {}
    yield TrackedRun(
        id=state["id"],
        name=name,
        status="KILLED" if abandoned else state["status"].upper(),
        config=folder.config,
        steps=folder.metrics,
        results={
            f"eval/{model}/{metric}": value
            for model in ("base", "trained")
            for metric, value in read_memo(folder.evaluation(model), dict, dict[str, Any]()).items()
        }
        | {f"tasks/{m}/{s.task}/{s.metric}": getattr(s, m) for s in scores for m in MODELS}
        | {"perf/goodput": state.get("goodput")}
        | use,
        last_step=state["steps"],
        tags=shown(dict(flatten(facts)), "provenance."),
        artifacts=(
            folder.provenance,
            folder.eval_metrics,
            folder.scores,
            folder.eval / "trained.samples.jsonl",
            *[folder.completions] * (has_ended or _size(folder.completions) < _RESENT_BYTES),
            folder.report,
        ),
        data_sets=read_memo(folder.provenance, data_sets_of, ()),
        export=folder.export if folder.export in exports else None,
        exports=exports,
    )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _state(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["status"] not in ("running", "finished", "failed", "stopped"):
        raise ValueError(stored["status"])
    if not re.fullmatch(r"[\w-]+", stored["id"]):
        raise ValueError(stored["id"])
    return stored | {"steps": int(stored["steps"])}


def _facts(provenance: dict[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {k: provenance[k] for k in ("code", "packages") if k in provenance}
    facts["model"] = {key: provenance["model"][key] for key in ("path", "revision")}
    if backend := provenance["model"].get("backend"):
        facts["model"]["backend"] = backend
    facts["data"] = {side: list(d["files"].values()) for side, d in provenance["data"].items()}
    return facts | {"segment": provenance["segments"][-1]}


def _study(run: RunFolder, stage: str, name: str) -> Iterator[TrackedRun]:
    folder = run.study_of(stage)
    if (study := read_study(folder)) is None:
        return
    trials = read_trials(folder)
    best = next((trial for trial in trials if trial.number == study.best), None)
    yield TrackedRun(
        id=study.id,
        name=f"{name} {stage}",
        status=study.status.upper(),
        config=folder.config,
        results={f"best/{key}": value for key, value in best.values.items()} if best else {},
        last_step=len(trials),
        tags=shown(best.point if best else {}, "best."),
        artifacts=(folder.trials_csv, folder.best, run.report),
    )
    for trial, differences in zip(trials, _trial_names(trials), strict=True):
        curves = ", ".join(curve for curve, points in study.curves.items() if trial.point in points)
        results = trial.values | {"memory_gb": trial.memory_gb}
        results["efficiency"] = efficiency(study, trials, trial)
        yield TrackedRun(
            id=f"{study.id}-{trial.number}",
            name=f"{trial.point['cluster.nodes']} node(s), {curves}" if curves else differences,
            status=_STATUS.get(trial.state, trial.state),
            config=folder.config,
            parent=study.id,
            point=trial.point,
            steps=trial.run_folder(folder).metrics,
            results={f"{stage}/{key}": value for key, value in results.items()},
            tags={"trial": str(trial.number)}
            | {key: text for key, text in (("reason", trial.reason), ("scaling", curves)) if text},
        )


def _trial_names(trials: list[Trial]) -> list[str]:
    points = [trial.point for trial in trials]
    names = names_of(points)
    if not any(names):
        # Beside an empty point, every key differs.
        names = names_of([*points, {}])[:-1]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name} (trial {trial.number})".lstrip()
        for trial, name in zip(trials, names, strict=True)
    ]
