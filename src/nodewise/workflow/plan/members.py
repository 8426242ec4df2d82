"""Gives each run of an experiment its folder, and a config that stands alone."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from nodewise.analysis import experiment_records
from nodewise.analysis.experiment_records import ExperimentRecord, read_experiment
from nodewise.analysis.tracking.sent import TrackingStore
from nodewise.core.config.experiment import FROM_THE_EXPORT, Experiment, StageRun
from nodewise.core.config.loader import with_values
from nodewise.core.config.schema import KEYS, Config, changed_results, effect_of
from nodewise.core.storage.cache import fingerprint
from nodewise.core.storage.run_folder import ExperimentFolder, RunFolder
from nodewise.engines.base import given_in
from nodewise.engines.registry import ENGINES
from nodewise.errors import UserError
from nodewise.workflow.plan.identity import AFTER_TRAINING

_LONGEST_VALUE, _LONGEST_NAME = 32, 120


@dataclass(frozen=True, eq=False)
class Member:
    """One run of an experiment."""

    source: StageRun
    config: Config
    # The same with the first stage's model, whose shape and tokenizer every export has. It lets a
    # later stage be checked and predicted before the model that it starts from exists.
    stand_in: Config
    parent: "Member | None"
    # Stands for its settings and those before it, and is known without reading any file.
    lineage: str

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.results_dir / self.name)


def folder_of(experiment: Experiment) -> ExperimentFolder:
    return ExperimentFolder(experiment.config.results_dir / experiment.config.name)


def members_of(experiment: Experiment) -> list[Member]:
    """Stage by stage. A run keeps the folder that it has, though the matrix has gained a key."""
    folder, lineages = folder_of(experiment), dict[StageRun | None, str]()
    _refuse_the_other_kind(experiment, folder)
    for run in experiment.runs:
        lineages[run] = _lineage(run, lineages.get(run.parent))
    if experiment.is_single:
        (run,) = experiment.runs
        return [Member(run, run.config, run.config, None, lineages[run])]

    names, members = _names(experiment, lineages), dict[StageRun | None, Member]()
    values = {"results_dir": str(folder.runs), "cache_dir": str(experiment.config.cache)}
    if experiment.config.tracking.uri:
        values["tracking.uri"] = TrackingStore.of(experiment.config).uri
    first = with_values(experiment.config, values)
    shared = {key: first.value(key) for key in ("results_dir", "cache_dir", "tracking")}
    for run in experiment.runs:
        config = stand_in = run.config.model_copy(update=shared | {"name": names[run]})
        if parent := members.get(run.parent):
            start = dict.fromkeys(FROM_THE_EXPORT, None) | {"model.init": "pretrained"}
            config = with_values(config, start | {"model.path": str(_model_of(parent))})
            # An export has the template that it was trained with.
            if (template := parent.stand_in.data.chat_template) and not config.data.chat_template:
                stand_in = with_values(stand_in, {"data.chat_template": str(template)})
        members[run] = Member(run, config, stand_in, parent, lineages[run])
    return list(members.values())


def record_of(experiment: Experiment, members: list[Member], id: str) -> ExperimentRecord:
    root = folder_of(experiment).root
    folders = {m.source: str(m.folder.root.relative_to(root)) for m in members}
    return ExperimentRecord(
        id=id,
        name=root.name,
        status="running",
        keys=experiment.keys,
        stages=experiment.stages,
        variants=[
            experiment_records.Variant(point=point, runs={run.stage: folders[run] for run in runs})
            for point, runs in experiment.variants
        ],
        members=[
            experiment_records.Member(
                folder=folders[m.source],
                stage=m.source.stage,
                point=m.source.point,
                parent=m.parent and folders[m.parent.source],
                lineage=m.lineage,
            )
            for m in members
        ],
    )


def _refuse_the_other_kind(experiment: Experiment, folder: ExperimentFolder) -> None:
    """Both write config.yaml and report.html."""
    if experiment.is_single and folder.record.exists():
        raise UserError(
            f"{folder.root} holds an experiment, and this config is one run. Change name."
        )
    if not experiment.is_single and (folder.state.exists() or folder.sweep.study.exists()):
        raise UserError(
            f"{folder.root} holds one run, and this config has stages or a matrix. Change name."
        )


def _model_of(parent: Member) -> Path:
    """Where its whole model is going to be."""
    name, given = parent.config.train.engine, given_in(parent.config)
    if name == "mcore" or ENGINES[name].exports_model(given):
        return parent.folder.export
    if ENGINES[name].exports_lora(given):
        return parent.folder.merged
    raise UserError(
        f"no stage can follow {parent.source.stage}: {name} leaves adapters that cannot be merged"
        " here, or a checkpoint of its own, and not a whole Hugging Face model."
    )


def _lineage(run: StageRun, parent: str | None) -> str:
    config = run.config
    results = {
        key: value
        for key, value in changed_results(config).items()
        if not config.is_idle(key) and not key.startswith(AFTER_TRAINING)
    }
    # Variants that differ only in their layout or their evaluation are runs of their own.
    others = {
        key: value
        for key, value in run.point.items()
        for own in [key.split(".", 2)[-1] if key.startswith("stages.") else key]
        if own not in KEYS or effect_of(own) != "result" or own.startswith(AFTER_TRAINING)
    }
    return fingerprint(to_jsonable_python([results, others, parent]))


def _names(experiment: Experiment, lineages: dict[StageRun | None, str]) -> dict[StageRun, str]:
    record = read_experiment(folder_of(experiment))
    stored = {m.lineage: Path(m.folder).name for m in record.members} if record else {}
    names = {run: stored.pop(lineages[run]) for run in experiment.runs if lineages[run] in stored}
    # Other settings have changed, so the run in the folder is extended or set aside.
    by_point = {
        (m.stage, repr(m.point)): stored[m.lineage]
        for m in (record.members if record else ())
        if m.lineage in stored
    }
    for run in (run for run in experiment.runs if run not in names):
        if name := by_point.pop((run.stage, repr(run.point)), None):
            names[run] = name
    # Some file systems take no account of case.
    taken = {name.lower() for name in names.values()}
    endings = Counter(key.rpartition(".")[2] for key in experiment.keys)
    for run in (run for run in experiment.runs if run not in names):
        parts = [
            f"{end if endings[end] == 1 else key.removeprefix('stages.')}-{_word(value)}"
            for key, value in run.point.items()
            for end in [key.rpartition(".")[2]]
        ]
        name = re.sub(r"[^\w.+-]+", "-", ".".join([run.stage, *parts]))
        if name.lower() in taken or len(name.encode()) > _LONGEST_NAME:
            start = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
            name = f"{start}.{fingerprint([run.stage, run.point])[:6]}"
        taken.add(name.lower())
        names[run] = name
    return names


def _word(value: Any) -> str:
    """A matrix value, for a folder's name."""
    if isinstance(value, list | dict):
        return fingerprint(value)[:6]
    text = Path(value).name if isinstance(value, str) else str(value).lower()
    text = f"{value:.6}" if isinstance(value, float) else text
    return text[:_LONGEST_VALUE]
