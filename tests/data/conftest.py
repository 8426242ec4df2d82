import itertools

import pytest

from nodewise.data.preprocessing.build import preprocess
from nodewise.workflow.plan.inputs import resolve_inputs
from tests.support import runs, tiny


@pytest.fixture
def resolve(values, tmp_path, monkeypatch):
    """From `data.train` and other keys to a run, with relative paths in the test's folder."""
    monkeypatch.chdir(tmp_path)
    return lambda train, **keys: resolve_inputs(
        runs.config_of(values | runs.layout(**keys) | {"data.train": train})
    )


@pytest.fixture
def tokenise(resolve, tmp_path):
    """From rows, or `data.train`, to the folder of their tokens."""
    numbers = itertools.count()

    def tokenise(rows=None, tokenizer=None, train=None, **keys):
        (folder := tmp_path / str(next(numbers))).mkdir()
        if tokenizer:
            tokenizer.save_pretrained(folder / "given")
            keys["model__tokenizer"] = folder / "given"
        path = tiny.write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        preprocess(resolve(train or path, **keys).train_data, folder)
        return folder

    return tokenise
