"""Resolves `data.train` and `data.valid` to files."""

import fnmatch
import re
from pathlib import Path, PurePosixPath
from typing import Any

from nodewise.config.sections.data import Source
from nodewise.data.readers import SUFFIXES
from nodewise.errors import UserError, did_you_mean
from nodewise.sources import demo, hub
from nodewise.specs.files import InputFile
from nodewise.storage.cache import file_digest

_PREFERRED = (".parquet", ".jsonl", ".ndjson", ".json", ".txt")
_VALID_SPLITS = ("validation", "valid", "val", "dev", "test")


def resolve_source(key: str, source: Source, cache: Path) -> tuple[Source, list[InputFile]]:
    """The source with its path or commit pinned, and its files. `key` is its config key."""
    path = Path(source.path).expanduser()
    if source.path in demo.SOURCES:
        path = demo.write(source.path, cache)
    elif path.is_file():
        path = path.absolute()
        source = source.model_copy(update={"path": str(path)})
    elif path.is_dir():
        raise UserError(f"{key}: {source.path} is a folder. List the files in it.")
    elif hub.is_hub_id(source.path) and path.suffix.lower() not in SUFFIXES:
        try:
            repository = hub.pin("dataset", source.path, source.revision, cache)
            names = _split_files(
                repository, source, ("train",) if "train" in key else _VALID_SPLITS
            )
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        pinned = source.model_copy(update={"revision": repository.commit})
        return pinned, [repository.file(name, cache) for name in names]
    else:
        beside = [str(file) for file in path.parent.glob("*")]
        raise UserError(
            f"{key}: there is no file {path.absolute()}.{did_you_mean(str(path), beside)}"
        )
    if source.subset or source.split or source.revision:
        raise UserError(f"{key}: subset, split and revision are for hub data sets, not {path}.")
    return source, [InputFile(path=path, digest=file_digest(path, cache))]


def _split_files(repository: hub.Repository, source: Source, usual: tuple[str, ...]) -> list[str]:
    splits = _splits(repository, source.subset)
    for split in (source.split,) if source.split else usual:
        if splits.get(split):
            return splits[split]
    raise UserError(
        f"{source.path} has no {source.split or usual[0]} split in {', '.join(SUFFIXES)} files."
        f" Its splits are: {', '.join(splits) or 'none'}."
        f" Write {{path: {source.path}, split: ...}}."
    )


def _splits(repository: hub.Repository, subset: str | None) -> dict[str, list[str]]:
    names = [
        name
        for name in repository.names
        if PurePosixPath(name).suffix in SUFFIXES and not name.startswith((".", "dataset_info"))
    ]
    declared = _declared_files(repository, subset)
    if declared is None:
        if subset:
            names = [name for name in names if subset in PurePosixPath(name).parts[:-1]]
        # A repository may hold the same rows in several formats.
        suffixes = {PurePosixPath(name).suffix for name in names}
        preferred = next((suffix for suffix in _PREFERRED if suffix in suffixes), None)
        names = [name for name in names if PurePosixPath(name).suffix == preferred]
        by_name = {
            split: [name for name in names if split in re.split(r"[-._/ 0-9]", name)]
            for split in ("train", *_VALID_SPLITS)
        }
        found = {split: files for split, files in by_name.items() if files}
        if sum(map(len, found.values())) > len(set().union(*found.values())):
            raise UserError(f"{repository.repo} has a file named after two splits. Download it.")
        if len({PurePosixPath(name).parent for name in found.get("train", names)}) > 1:
            raise UserError(f"{repository.repo} has data in several folders. Name one as `subset`.")
        return found or {"train": names}
    splits: dict[str, list[str]] = {}
    for entry in _listed(declared):
        split, paths = (
            (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        )
        for pattern in _listed(paths):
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


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
