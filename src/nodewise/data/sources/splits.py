"""Which files of a data set make up a split: as its card says, or else by their names."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from nodewise.core import hub
from nodewise.core.config.fields import as_list
from nodewise.core.config.sections.data import Source
from nodewise.data.readers.records import suffix_of
from nodewise.errors import UserError

_PREFERRED = (".parquet", ".jsonl", ".ndjson", ".json", ".txt", ".csv", ".tsv")
_WORD = r"(?<![^-._/ 0-9]){}(?![^-._/ 0-9])"
VALID_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_LONGER = {"train": "train(ing)?", "eval": "eval(uation)?", "test": "test(ing)?"}


def split_files(repository: hub.Repository, source: Source, usual: tuple[str, ...]) -> list[str]:
    splits = _splits(repository, source.subset)
    for split in (source.split,) if source.split else usual:
        if splits.get(split):
            return splits[split]
    raise UserError(
        f"{source.path} has no {source.split or usual[0]} split in files that can be read."
        f" Its splits are: {', '.join(splits) or 'none'}."
        f" Write {{path: {source.path}, split: ...}}."
    )


def splits_by_name(
    names: list[str], splits: Sequence[str] = ("train", *VALID_SPLITS)
) -> dict[str, list[str]]:
    words = {split: _WORD.format(_LONGER.get(split, re.escape(split))) for split in splits}
    found = {
        split: [name for name in names if re.search(word, name, re.IGNORECASE)]
        for split, word in words.items()
    }
    return {split: files for split, files in found.items() if files}


def _splits(repository: hub.Repository, subset: str | None) -> dict[str, list[str]]:
    names = [
        name
        for name in repository.names
        if suffix_of(PurePosixPath(name)) in _PREFERRED
        and not name.startswith((".", "dataset_info"))
    ]
    declared = _declared_files(repository, subset)
    if declared is None:
        if subset:
            names = [name for name in names if subset in PurePosixPath(name).parts[:-1]]
        # A repository may hold the same rows in several formats.
        suffixes = {suffix_of(PurePosixPath(name)) for name in names}
        preferred = next((suffix for suffix in _PREFERRED if suffix in suffixes), None)
        names = [name for name in names if suffix_of(PurePosixPath(name)) == preferred]
        found = splits_by_name(names)
        if sum(map(len, found.values())) > len(set().union(*found.values())):
            raise UserError(f"{repository.repo} has a file named after two splits. Download it.")
        if len({PurePosixPath(name).parent for name in found.get("train", names)}) > 1:
            raise UserError(f"{repository.repo} has data in several folders. Name one as `subset`.")
        return found or {"train": names}
    splits: dict[str, list[str]] = {}
    for entry in as_list(declared):
        split, paths = (
            (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        )
        for pattern in as_list(paths):
            splits.setdefault(split, []).extend(fnmatch.filter(names, pattern.replace("**/", "*")))
    return splits


def _declared_files(repository: hub.Repository, subset: str | None) -> Any:
    """The `data_files` that the card gives for the subset, if the card has any."""
    subsets = {entry.get("config_name", "default"): entry for entry in repository.subsets}
    if not subsets:
        return None
    defaults = [n for n, s in subsets.items() if n == "default" or s.get("default")] or [*subsets]
    chosen = subset or (defaults[0] if len(defaults) == 1 else None)
    if chosen not in subsets:
        raise UserError(
            f"{repository.repo} has the subsets {', '.join(subsets)}. Name one, as in"
            f" {{path: {repository.repo}, subset: {defaults[0]}}}."
        )
    return subsets[chosen].get("data_files")
