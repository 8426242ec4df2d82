"""What a rank and its node's agent tell each other, through a folder on the node itself."""

import functools
import os
import time
import uuid
from pathlib import Path

from nodewise.core.storage.files import write_text

VARIABLE = "NODEWISE_MAILBOX"
TASK, SAVE, PULSE = "task.json", "save", "pulse"


@functools.cache
def folder() -> Path | None:
    """None in a process that no agent has started."""
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def report_progress() -> None:
    """Tell the watchdog that this rank is getting somewhere. Cheap enough for an inner loop."""
    _pulse(int(2 * time.monotonic()))


@functools.lru_cache(maxsize=1)
def _pulse(_: int) -> None:
    if (own := folder()) is not None:
        (own / PULSE).touch()


def is_asked_to_save() -> bool:
    return (own := folder()) is not None and (own / SAVE).exists()


def post(kind: str, text: str) -> None:
    """A `note` for the user, or a `failure`."""
    if (own := folder()) is not None:
        write_text(own / f"{kind}-{uuid.uuid4().hex}", text)


def collect(own: Path, kind: str) -> list[str]:
    texts = {path: path.read_text(encoding="utf-8") for path in own.glob(f"{kind}-*")}
    for path in texts:
        path.unlink()
    return list(texts.values())
