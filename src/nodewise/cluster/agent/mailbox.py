"""How a rank and its node's agent talk: through files in a folder on the node itself."""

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
    """The mailbox folder, or None in a process that no agent has started."""
    return Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None


def report_progress() -> None:
    """Tells the hang watchdog that this rank is making progress. Cheap enough for an inner loop."""
    _touch_progress_file(int(2 * time.monotonic()))


@functools.lru_cache(maxsize=1)
def _touch_progress_file(_: int) -> None:
    if (own := folder()) is not None:
        (own / PULSE).touch()


def is_asked_to_save() -> bool:
    return (own := folder()) is not None and (own / SAVE).exists()


def post(kind: str, text: str) -> None:
    """Leaves a message for the agent. `kind` is `note`, for the user, or `failure`."""
    if (own := folder()) is not None:
        write_text(own / f"{kind}-{uuid.uuid4().hex}", text)


def collect(own: Path, kind: str) -> list[str]:
    texts = {path: path.read_text(encoding="utf-8") for path in own.glob(f"{kind}-*")}
    for path in texts:
        path.unlink()
    return list(texts.values())
