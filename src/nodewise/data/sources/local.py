"""The files that a path stands for: one file, a Megatron prefix, a folder or a glob."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nodewise.data.readers.records import READABLE, kind_of, suffix_of
from nodewise.data.sources.splits import splits_by_name
from nodewise.errors import UserError

# What lies beside data, and is none.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|.*\.md|(dataset_(infos?|dict)|state)\.json|_success",
    re.IGNORECASE,
)


class Found(NamedTuple):
    # The same path, from any working folder.
    pinned: str
    files: list[Path]
    skipped: Sequence[str] = ()

    @property
    def indexes(self) -> list[Path]:
        pairs = {f: f.with_suffix(".idx") for f in self.files if kind_of(f) == "tokens"}
        for data, index in pairs.items():
            if not index.is_file():
                raise UserError(
                    f"{data} has no {index.name} beside it. Megatron makes the two together."
                )
        return list(pairs.values())


def find(given: Path, splits: Sequence[str] | None, split: str | None) -> Found | None:
    """Of a folder that holds several, the `split`, or else the first of `splits` that it has."""
    path = given.absolute()
    data = path.with_suffix(".bin") if path.suffix == ".idx" else Path(f"{path}.bin")
    if path.is_dir():
        return _folder(path, splits, split)
    if path.is_file() and path.suffix != ".idx":
        return Found(str(path), [path])
    if data.is_file():
        return Found(str(data), [data])
    if not re.search(r"[*?[]", str(given)):
        return None
    pattern = str(Path(glob.escape(str(Path.cwd())), given))
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    files, others = _sorted_out([match for match in matches if not match.is_dir()])
    if not files:
        raise UserError(f"no data file matches {pattern}. Use {READABLE}.")
    return Found(pattern, files, [other.name for other in others])


def _sorted_out(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, and those that may be data but cannot be read."""
    kept = sorted({path for path in paths if not _NOT_DATA.fullmatch(path.name)})
    files, seen = [path for path in kept if kind_of(path)], dict[Path, Path]()
    for file in files:
        stem = file.with_name(file.name.lower().removesuffix(".gz").removesuffix(suffix_of(file)))
        if (other := seen.setdefault(stem, file)) != file:
            raise UserError(
                f"{other} and {file.name} may hold the same rows. Name one kind, as in"
                f" {file.parent}/*{file.suffix}."
            )
    indexes = {file.with_suffix(".idx") for file in files}
    return files, [path for path in kept if not kind_of(path) and path not in indexes]


def _below(folder: Path) -> list[Path]:
    found, seen = [], set()

    def fail(error: OSError) -> None:
        raise error

    for root, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        is_new = (real := Path(root).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        found += [Path(root, name) for name in names if is_new and not name.startswith(".")]
    return found


def _folder(folder: Path, wanted: Sequence[str] | None, split: str | None) -> Found:
    files, others = _sorted_out(_below(folder))
    if not files:
        raise UserError(f"the folder {folder} holds no data file. Use {READABLE}.")
    names = [str(file.relative_to(folder)) for file in files]
    splits, chosen = splits_by_name(names), names
    is_one_split = len(splits) == 1 and (names in splits.values() or {*splits} <= {*(wanted or ())})
    if split:
        if not (chosen := splits_by_name(names, [split]).get(split, [])):
            raise UserError(f"no file in {folder} is named after the split {split}.")
    # Or a folder of train.jsonl and test.jsonl would be trained on whole.
    elif wanted and splits and not is_one_split:
        chosen = next((splits[name] for name in wanted if name in splits), [])
        if not chosen or sorted(n for own in splits.values() for n in own) != sorted(names):
            raise UserError(
                f"the names of the files in {folder} speak of the splits {', '.join(splits)}, so it"
                f" is not clear which are meant. Name them, or use a glob such as {folder}/*."
            )
    skipped = [str(other.relative_to(folder)) for other in others]
    return Found(str(folder), [folder / n for n in chosen], sorted({*names} - {*chosen}) + skipped)
