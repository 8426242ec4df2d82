"""A run folder's files, as the MLflow runs that they should become. Needs no MLflow."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nodewise.analysis.lm_eval_scores import MODELS, read_scores
from nodewise.analysis.study_records import efficiency, read_study, read_trials
from nodewise.core.config import yaml_text
from nodewise.core.config.secrets import HIDDEN, SECRET_NAME, Secrets
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.files import read_memo
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import DamagedFile, UserError

_STATUS = {"COMPLETE": "FINISHED", "FAIL": "FAILED", "PRUNED": "KILLED", "WAITING": "KILLED"}


@dataclass(frozen=True)
class TrackedRun:
    """What one MLflow run should hold: a training run, a study, or a trial."""

    id: str
    name: str
    status: str
    config: Path
    parent: str | None = None
    point: Mapping[str, Any] = field(default_factory=dict)
    steps: Path | None = None
    results: Mapping[str, float | None] = field(default_factory=dict)
    # The step that `results` belong to.
    last_step: int = 0
    tags: Mapping[str, str] = field(default_factory=dict)
    artifacts: tuple[Path, ...] = ()

    @property
    def stamp(self) -> str:
        """A fingerprint that changes whenever anything but the step metrics does."""
        times = [path.stat().st_mtime_ns for path in self.artifacts if path.exists()]
        return fingerprint([self.status, dict(self.results), dict(self.tags), times])

    def parameters(self) -> dict[str, str]:
        values = dict(self.point)
        # The steps are worth sending though the config's copy is damaged.
        with contextlib.suppress(UserError, AttributeError):
            values = dict(_flatten(yaml_text.read(self.config)[0])) | values
        return {key: _shown(key, value) for key, value in values.items()}


def tracked_runs(folder: RunFolder) -> list[TrackedRun]:
    """The folder's runs, parents before their children.

    Runs in `earlier/` are included, as they may have steps left to send. What a damaged file
    describes is left out: the command that needs that file names it.
    """
    found: list[TrackedRun] = []
    for each in [*map(RunFolder, sorted(folder.earlier.glob("*"))), folder]:
        found += _run(each, folder.root.name, is_current=each is folder)
        for stage in ("sweep", "scale"):
            with contextlib.suppress(DamagedFile):
                found += _study(each, stage, folder.root.name)
    # Where `earlier/` holds a part of a run that is current again, the current one counts.
    return list({run.id: run for run in found}.values())


def _run(folder: RunFolder, name: str, is_current: bool) -> Iterator[TrackedRun]:
    state = read_memo(folder.state, _state, None)
    if not state or not folder.config.exists():
        return
    facts, scores = read_memo(folder.provenance, _facts, dict[str, Any]()), []
    with contextlib.suppress(DamagedFile):
        scores = found.scores if (found := read_scores(folder)) else []
    abandoned = state["status"] == "stopped" or (state["status"] == "running" and not is_current)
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
        | {"perf/goodput": state.get("goodput")},
        last_step=state["steps"],
        tags={f"provenance.{key}": _shown(key, value) for key, value in _flatten(facts)},
        artifacts=(
            folder.provenance,
            folder.eval_metrics,
            folder.scores,
            folder.eval / "trained.samples.jsonl",
            folder.completions,
            folder.report,
        ),
    )


def _state(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["status"] not in ("running", "finished", "failed", "stopped"):
        raise ValueError(stored["status"])
    if not re.fullmatch(r"[\w-]+", stored["id"]):
        raise ValueError(stored["id"])
    return stored | {"steps": int(stored["steps"])}


def _facts(provenance: dict[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {k: provenance[k] for k in ("code", "packages") if k in provenance}
    facts["model"] = {key: provenance["model"][key] for key in ("path", "revision")}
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
        tags={
            f"best.{key}": _shown(key, value) for key, value in (best.point if best else {}).items()
        },
        artifacts=(folder.trials_csv, folder.best, run.report),
    )
    for trial in trials:
        curves = ", ".join(curve for curve, points in study.curves.items() if trial.point in points)
        results = trial.values | {"memory_gb": trial.memory_gb}
        results["efficiency"] = efficiency(study, trials, trial)
        yield TrackedRun(
            id=f"{study.id}-{trial.number}",
            name=f"{trial.point['cluster.nodes']} node(s), {curves}"
            if curves
            else f"trial {trial.number}",
            status=_STATUS.get(trial.state, trial.state),
            config=folder.config,
            parent=study.id,
            point=trial.point,
            steps=trial.run_folder(folder).metrics,
            results={f"{stage}/{key}": value for key, value in results.items()},
            tags={
                key: text for key, text in (("reason", trial.reason), ("scaling", curves)) if text
            },
        )


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _shown(key: str, value: Any) -> str:
    """The value as text, with secrets hidden, since an MLflow store is often shared."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if key.startswith("cluster.") and SECRET_NAME.search(f"{key} {text}"):
        return HIDDEN
    return Secrets({}).hide(text)
