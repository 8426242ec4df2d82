"""Writes that a kill cannot leave half done, and reads that tolerate a writer at work."""

import contextlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# The mode of a config file, which may hold secrets in `cluster.env` or `tracking.uri`.
PRIVATE = 0o600


def write_text(path: Path, text: str, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, default: Any = None) -> Any:
    """The file's content, or `default` if there is no such file."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return default


def wait_for_file(path: Path, seconds: float) -> bool:
    """Waits for a file that another host has written, and returns whether it appeared.

    The folder is listed, since that makes an NFS client look again.
    """
    deadline = time.monotonic() + seconds
    while not (found := any(path.parent.glob(f"{path.name}*")) and path.exists()):
        if time.monotonic() >= deadline:
            break
        time.sleep(0.5)
    return found


def append_line(path: Path, record: dict[str, Any]) -> None:
    # Closing the file after each line is what makes the line visible to other NFS clients.
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, ensure_ascii=False) + "\n")


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The records of a JSON Lines file, without a last line that is still being written."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []


def write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records))


def last_lines(path: Path, window: int = 2**16) -> list[dict[str, Any]]:
    """The whole records in the last `window` bytes of a JSON Lines file."""
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - window))
            lines = file.read().split(b"\n")[1 if start else 0 : -1]
    except FileNotFoundError:
        return []
    return [json.loads(line) for line in lines]


def lines_after(path: Path, step: int) -> list[dict[str, Any]]:
    """The step metrics that follow `step`, read from the end of the file."""
    window, size = 2**15, path.stat().st_size if path.exists() else 0
    while True:
        lines = last_lines(path, window)
        if window > 2 * size or (lines and lines[0]["step"] <= step + 1):
            return [line for line in lines if line["step"] > step]
        window *= 8


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-links the file, or else copies it.

    Use it only for a file that nothing will write into.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    (partial := target.with_name(f".{target.name}.new")).unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError:
        shutil.copyfile(source, partial)
    partial.replace(target)


def partial_name(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` only if the block succeeds."""
    partial = partial_name(target)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy_files(names: Sequence[str], source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
