"""`export.json`: the small file that stands for a run's export, for a user's rule to depend on."""

import json

from nodewise.analysis.report.outcome import read_history
from nodewise.core.storage.files import write_text
from nodewise.core.storage.run_folder import RunFolder
from nodewise.workflow.plan.identity import read_state
from nodewise.workflow.plan.resumption import last_step_of


def describe_export(folder: RunFolder) -> str:
    """Empty if there is no export."""
    state = read_state(folder)
    if state is None or not folder.export.exists():
        return ""
    step = last_step_of(folder, state)
    if state.identity.get("train.export") == "best" and (history := read_history(folder)):
        step = history.validations.step_to_export(history.config, step)
    # Snakemake reruns a rule only if its input's content differs, which `run_id` sees to.
    fields = {"format_version": 1, "path": str(folder.export), "step": step, "run_id": state.id}
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"


def is_current(folder: RunFolder) -> bool:
    """It is not in a folder that was moved, or that the first release made."""
    file = folder.export_manifest
    return file.exists() and file.read_bytes() == describe_export(folder).encode()


def write_export_manifest(folder: RunFolder) -> None:
    if not is_current(folder):
        write_text(folder.export_manifest, describe_export(folder))
