"""The cache that all runs share. An entry is named by its content, and exists only when whole."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nodewise.core.storage.files import read_json, staged_folder, write_json
from nodewise.core.storage.lock import locked

_REMEMBER_ABOVE_BYTES = 2**24


def fingerprint(value: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path, cache: Path) -> str:
    """The SHA-256 of a file. A large file is read again only after it has been touched."""
    stat = path.stat()
    stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
    memo = cache / "digests" / fingerprint(str(path.resolve()))
    known = read_json(memo, {})
    if known.get("stamp") == stamp:
        return str(known["sha256"])
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > _REMEMBER_ABOVE_BYTES:
        write_json(memo, {"stamp": stamp, "sha256": digest})
    return digest


def build_once(
    entry: Path, build: Callable[[Path], None], waiting: Callable[[], None] = lambda: None
) -> bool:
    """Fill `entry` by `build`, unless it exists or another process does. True if we built it."""
    if entry.exists():
        return False
    with locked(entry.parent / ".locks" / entry.name, str(entry), wait=True, meanwhile=waiting):
        if entry.exists():
            return False
        with staged_folder(entry) as folder:
            build(folder)
    return True
