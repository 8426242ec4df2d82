"""Carries the tasks' data from the submitting host to a node that has no network.

lm-eval and its tasks' own code get their data from `datasets.load_dataset`. On that host each
call's result is saved, and on the node the same call is given it back.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets

from nodewise.core.storage.cache import fingerprint
from nodewise.errors import UserError


@contextlib.contextmanager
def saved_data(entry: Path, may_fetch: bool) -> Iterator[None]:
    fetch = datasets.load_dataset

    def load_dataset(*arguments: Any, **options: Any) -> Any:
        # A task may name a file beside its own, and the entry is renamed once it is whole.
        call = re.sub(r" at 0x\w+", "", repr([arguments, options]))
        saved = entry / "data" / fingerprint(call.replace(repr(str(entry))[1:-1], ""))
        if not saved.exists():
            if not may_fetch:
                raise UserError(
                    f"eval.tasks: a task asks for data that was not fetched for it, {call:.200}."
                    f" If lm-eval has been upgraded, delete {entry} and run again."
                )
            fetch(*arguments, **options).save_to_disk(str(saved))
        return datasets.load_from_disk(str(saved))

    # Or else what a task makes of its data would be kept in the entry, beyond a change to the task.
    datasets.disable_caching()
    datasets.disable_progress_bars()
    with mock.patch.object(datasets, "load_dataset", load_dataset):
        yield
