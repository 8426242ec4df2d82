"""JSON objects that carry their own checksum, so that a flipped digit is not taken for a value."""

import json
import zlib
from pathlib import Path
from typing import Any

from nodewise.core.storage.checksums import Damaged
from nodewise.core.storage.files import read_stored, write_json
from nodewise.errors import DamagedFile

_KEY, _PREFIX = "checksum", "crc32:"


def with_checksum(value: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(value))
    plain.pop(_KEY, None)
    return plain | {_KEY: _checksum(plain)}


def write_checked(path: Path, value: dict[str, Any]) -> None:
    write_json(path, with_checksum(value))


def is_unchanged(stored: dict[str, Any]) -> bool:
    return stored.get(_KEY) == with_checksum(stored)[_KEY]


def verified(stored: dict[str, Any]) -> dict[str, Any]:
    """It without its checksum, or a ValueError. One from before checksums is taken as it is."""
    value = {key: item for key, item in stored.items() if key != _KEY}
    # Damage to the key must not turn the check off.
    had_one = any(isinstance(item, str) and item.startswith(_PREFIX) for item in value.values())
    if stored[_KEY] != _checksum(value) if _KEY in stored else had_one:
        raise ValueError("its checksum differs")
    return value


def read_checked(path: Path, fault: str = "is damaged") -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return read_stored(path, verified, {})
    except DamagedFile:
        raise Damaged(path, fault) from None


def write_with_spare(path: Path, value: dict[str, Any]) -> None:
    """For a file without which a run could not go on."""
    write_checked(_spare(path), value)
    write_checked(path, value)


def read_with_spare(path: Path) -> dict[str, Any]:
    remedy = f"Copy {_spare(path)} over it" if _spare(path).exists() else "Restore it"
    return read_checked(path, f"is damaged. {remedy}, unless a later nodewise wrote it")


def _spare(path: Path) -> Path:
    return path.with_suffix(".spare.json")


def _checksum(value: dict[str, Any]) -> str:
    return f"{_PREFIX}{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
