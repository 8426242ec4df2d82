"""The failures that are reported without a traceback, and their exit statuses."""

import contextlib
import difflib
import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path


class NodewiseError(Exception):
    """A failure whose message says everything the user needs."""

    exit_status = 1


class UserError(NodewiseError):
    """Bad config, data or model. The message names the cause and a value that works."""

    exit_status = 2


class DamagedFile(UserError, ValueError):
    """A file that we stored no longer holds what we wrote."""


class DiskFull(UserError):
    """A disk or a quota has no room left."""

    def __init__(self, path: Path | str | None) -> None:
        which = "a disk or quota"
        if path:
            path = Path(path).absolute()
            mount = next(each for each in (path, *path.parents) if os.path.ismount(each))
            which = f"the disk or quota of {path} (mounted at {mount})"
        super().__init__(
            f"{which} is full. Nothing that was saved is lost. Free some space, and run the same"
            " command."
        )


def says_disk_is_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    # Libraries in Rust and C++ pass on only the system's words.
    return re.search(r"No space left on device|[Dd]isk quota exceeded", str(error)) is not None


def file_written(error: BaseException) -> str | None:
    """The error of a copy or a link names its source first."""
    return getattr(error, "filename2", None) or getattr(error, "filename", None)


def explained(error: BaseException) -> NodewiseError | None:
    """The error as the user should see it, or None if it needs its traceback."""
    if isinstance(error, NodewiseError):
        return error
    return DiskFull(file_written(error)) if says_disk_is_full(error) else None


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a NodewiseError or a full disk plainly, and exit with its status."""
    try:
        yield
    except Exception as error:
        if (known := explained(error)) is None:
            raise
        print(f"error: {known}", file=sys.stderr)
        raise SystemExit(known.exit_status) from None


class Diverged(NodewiseError):
    """The loss or its gradient is not finite, as it would not be the next time."""


def without_log(error: BaseException) -> str:
    """Its message, less the path of the log that may close it."""
    return str(error).partition("\nLog: ")[0]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
