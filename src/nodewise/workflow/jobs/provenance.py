"""`provenance.json`: what went into a run, and a segment for each launch that trained it."""

import dataclasses
import datetime
import os
import platform
import socket
import uuid
from pathlib import Path
from typing import Any

from nodewise.core.specs.data import DataSpec
from nodewise.core.specs.run import RunSpec
from nodewise.core.specs.tasks import TrainTask
from nodewise.core.storage.checked_json import verified, write_checked
from nodewise.core.storage.files import read_memo
from nodewise.core.storage.run_folder import RunFolder
from nodewise.core.versions import installed_version
from nodewise.data.summary import read_summary
from nodewise.models.stored_sizes import slower_paths
from nodewise.models.valid_layouts import layout_of
from nodewise.workflow.plan.checks import input_warnings
from nodewise.workflow.plan.code_snapshot import Code

_PACKAGES = ("snakemake", "snakemake-executor-plugin-slurm", "optuna", "mlflow", "pydantic")


def begin_segment(task: TrainTask, code: Code) -> None:
    """Adds this launch's segment. The ranks later add their hosts, devices and packages to it."""
    run, path = task.run, RunFolder(task.run.folder).provenance
    config = run.config
    segment = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "after_step": task.done,
        **(
            {"engine": task.handover.model_dump(include={"package", "entry", "arguments"})}
            if task.handover
            else {"layout": dataclasses.asdict(layout_of(config, run.model.architecture))}
        ),
        "recompute": config.parallel.recompute,
        **(config.parallel.model_dump(include={"shard", "offload"}) if run.is_mcore else {}),
        "ranks_per_node": config.cluster.ranks_per_node,
        "accelerator": config.cluster.accelerator,
        "host": socket.gethostname(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "code": code.model_dump(mode="json"),
    }
    provenance = {
        "format_version": 1,
        "code": code.model_dump(mode="json"),
        "packages": {"python": platform.python_version()}
        | {p: installed_version(p) for p in _PACKAGES},
        "model": {
            "path": config.model.path,
            "revision": run.model.commit,
            "init": config.model.init,
            "backend": run.model.architecture.backend if run.is_mcore else None,
            "files": {_name(file.path, run.model.source): file.digest for file in run.model.files},
            "converted": str(run.model.entry) if run.is_mcore else None,
        },
        **_teacher(run),
        **({"lora": _lora(run)} if config.lora.rank else {}),
        "data": {
            "train": _data(run, run.train_data),
            "valid": _data(run, run.valid_data) if run.validates else {"files": {}},
        },
        "rewards": [reward.model_dump(mode="json") for reward in run.rewards],
        "tools": [tool.model_dump(mode="json") for tool in run.tools],
        "warnings": [*dict.fromkeys([*input_warnings(run), *slower_paths(run.model)])],
        "segments": [*_earlier_segments(path), segment],
    }
    write_checked(path, provenance)


def _earlier_segments(path: Path) -> list[dict[str, Any]]:
    """A damaged record is kept beside the new one, as nothing else tells of earlier launches."""
    segments = read_memo(path, lambda stored: list(map(dict, verified(stored)["segments"])), None)
    if segments is None and path.exists():
        path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:4]}"))
    return segments or []


def _name(path: Path, folder: Path) -> str:
    """The name with its subfolder, since all ranks' files in a Megatron checkpoint share one."""
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else path.name


def _teacher(run: RunSpec) -> dict[str, Any]:
    if not ((teacher := run.teacher) and (named := run.config.method.teacher(run.config))):
        return {}
    facts = {
        "path": named.path,
        "revision": teacher.commit,
        "backend": teacher.architecture.backend,
        "files": {_name(file.path, teacher.source): file.digest for file in teacher.files},
        "converted": str(teacher.entry),
    }
    return {"teacher": facts}


def _lora(run: RunSpec) -> dict[str, Any]:
    lora = run.config.lora
    start = {"init": {str(file.path): file.digest for file in run.adapter_files}}
    own = start if run.adapter else lora.model_dump(include={"targets", "train_whole"})
    return {"rank": lora.rank, "alpha": lora.alpha or 2 * (lora.rank or 0), **own}


def _data(run: RunSpec, data: DataSpec) -> dict[str, Any]:
    files = {str(file.path): file.digest for file in data.files}
    if not run.is_mcore:
        return {"files": {} if data.rows == "held_out" else files}
    found = dataclasses.asdict(read_summary(data.entry))
    names = ("rows", "kept", "truncated", "dropped_no_target", "dropped_long", "tokens")
    counts = {name: found[name] for name in names}
    return {"files": files, "part": data.rows, "tokenised": str(data.entry), **counts}
