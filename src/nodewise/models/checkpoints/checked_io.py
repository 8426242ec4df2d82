"""torch's checkpoint writer and reader, with a checksum for each stored item."""

import contextlib
import dataclasses
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from nodewise.core.storage.checksums import PENDING, ChecksummingWriter, Damaged
from nodewise.models.checkpoints.folders import open_weights


class _ChecksummingFileSystem(FileSystem):
    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        with Path(path).open(mode) as file:
            if mode != "wb" or not str(path).endswith(".distcp"):
                yield file
                return
            yield (writer := ChecksummingWriter(file))
        Path(f"{path}{PENDING}").write_bytes(writer.table())


def checksumming_writer(folder: Path) -> dcp.FileSystemWriter:
    """It leaves each file's checksums beside it, for `seal`."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.fs = _ChecksummingFileSystem()
    return writer


@contextlib.contextmanager
def checked_reading(folder: Path) -> Iterator[None]:
    """Within it, this rank checks the items that it loads from `folder`, and no others.

    Megatron makes its readers itself and takes none of ours, so their class is patched.
    """
    manifest, reader = open_weights(folder), dcp.FileSystemReader
    read_data, read_metadata = reader.read_data, reader.read_metadata

    def checked_data(self: Any, plan: Any, planner: Any) -> Any:
        by_file: dict[str, list[Any]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        # A file at a time, so that what was checked is still in memory when it is loaded.
        for name, items in by_file.items():
            if not (folder / name).exists():
                raise Damaged(folder / name, "is missing")
            for place in (self.storage_data[item.storage_index] for item in items):
                manifest.check(folder / name, place.offset, place.offset + place.length)
            read_data(self, dataclasses.replace(plan, items=items), planner).wait()
        return read_data(self, dataclasses.replace(plan, items=[]), planner)

    def checked_metadata(self: Any, *arguments: Any, **options: Any) -> Any:
        """Without checksums, damage shows only if it breaks the pickle."""
        try:
            return read_metadata(self, *arguments, **options)
        except (pickle.PickleError, EOFError, ValueError, AttributeError, ImportError) as error:
            if manifest.checksums(folder / ".metadata"):
                raise
            raise Damaged(folder / ".metadata") from error

    with mock.patch.multiple(reader, read_data=checked_data, read_metadata=checked_metadata):
        try:
            yield
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            causes = (cause for cause, _ in error.failures.values())
            raise next((c for c in causes if isinstance(c, Damaged)), error) from None
