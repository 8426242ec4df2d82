"""Fills the cache with the files and data of lm-evaluation-harness's tasks."""

from pathlib import Path

from nodewise.evaluation.harness_setup import use_entry
from nodewise.node import mailbox
from nodewise.ranks.inputs import unchanged
from nodewise.specs.tasks import TaskDataTask
from nodewise.storage.cache import build_once


def run(task: TaskDataTask) -> None:
    def build(folder: Path) -> None:
        use_entry(folder)
        from nodewise.evaluation.harness import fill_entry

        with unchanged(task.tasks.data, task.cache):
            for warning in fill_entry(task.tasks, folder):
                mailbox.post("note", f"Warning: {warning}.")

    build_once(task.tasks.entry, build, mailbox.pulse)
