"""The folders that a launch works with."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LaunchPaths:
    # The folder with the copy of this package that the ranks import.
    code: Path
    cache: Path
    # Each launch gets a folder in here.
    work: Path
    # Where the user typed the command, which relative paths in `cluster.setup` start from.
    directory: Path
