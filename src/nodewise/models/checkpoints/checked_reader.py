"""torch's checkpoint reader, made to read only the bytes that a rank needs, and to check them.

torch's own loads each stored item whole, however little of it is wanted.
"""

import contextlib
import dataclasses
import pickle
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from nodewise.core.storage.checksums import Damaged
from nodewise.core.storage.manifest import Manifest
from nodewise.core.threads import Progress, in_threads
from nodewise.errors import NodewiseError, UserError
from nodewise.models.checkpoints.folders import open_weights
from nodewise.models.checkpoints.read_tensor import dtype_named
from nodewise.models.checkpoints.tensor_location import ITEM_BYTES, Stored
from nodewise.models.checkpoints.torch_archive import Pickles

# With a block of checksums at either end, a piece fits in 32 MiB.
_PIECE_BYTES, _BUFFER_BYTES = 29 * 2**20, 2**25


class _Piece(NamedTuple):
    stored: Stored
    target: torch.Tensor


@contextlib.contextmanager
def checked_reading(folder: Path, progress: Progress) -> Iterator[None]:
    """Within it, this rank reads and checks what it loads from `folder`, and nothing else.

    Megatron makes its readers itself and takes none of ours, so their class is patched.
    """
    manifest, reader = open_weights(folder), dcp.FileSystemReader
    read_data, read_metadata = reader.read_data, reader.read_metadata
    # torch swallows an error in reading the metadata, and wraps any other.
    found: list[Damaged] = []

    def checked_data(self: Any, plan: Any, planner: Any) -> Any:
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        places = {item.storage_index: self.storage_data[item.storage_index] for item in plan.items}
        for path in {folder / place.relative_path for place in places.values()}:
            if not path.exists():
                raise Damaged(path, "is missing")
            # Threads must share each file's record of which blocks have been checked.
            manifest.checksums(path)
        for place in (places[item.storage_index] for item in objects):
            manifest.check(folder / place.relative_path, place.offset, place.offset + place.length)

        indices = list(dict.fromkeys(item.storage_index for item in tensors))
        located = in_threads(lambda n: _locate(manifest, folder, places[n]), indices, progress)
        stored, buffers = dict(zip(indices, located, strict=True)), threading.local()
        pieces = [
            piece
            for item in tensors
            for piece in _pieces(stored[item.storage_index], item, planner.resolve_tensor(item))
        ]
        in_threads(lambda piece: _load(piece, manifest, buffers), pieces, progress)
        return read_data(self, dataclasses.replace(plan, items=objects), planner)

    def checked_metadata(self: Any, *arguments: Any, **options: Any) -> Any:
        """Without checksums, damage shows only if it breaks the pickle."""
        try:
            return read_metadata(self, *arguments, **options)
        except (pickle.PickleError, EOFError, ValueError, AttributeError, ImportError):
            if not manifest.checksums(folder / ".metadata"):
                found.append(Damaged(folder / ".metadata"))
            raise

    with mock.patch.multiple(reader, read_data=checked_data, read_metadata=checked_metadata):
        try:
            yield
        except dcp.CheckpointException as error:
            causes = [*found, *(cause for cause, _ in error.failures.values())]
            raise next((c for c in causes if isinstance(c, NodewiseError)), error) from None


def _locate(manifest: Manifest, folder: Path, place: Any) -> Stored:
    """Where an item's numbers lie. What torch wrote before and after them is checked here."""
    path, start, stop = folder / place.relative_path, place.offset, place.offset + place.length
    manifest.check(path, start, start + 1)
    try:
        stored = Pickles().saved(path, start, place.length)
        if not isinstance(stored, Stored) or stored.dtype not in ITEM_BYTES:
            raise UserError(f"{path} does not hold what .metadata says. Copy the folder again.")
    except UserError:
        manifest.check(path, start, stop)
        raise
    manifest.check(path, start, stored.start)
    manifest.check(path, stored.stop, stop)
    return stored


def _pieces(stored: Stored, item: ReadItem, target: torch.Tensor) -> Iterator[_Piece]:
    """The part of a stored tensor that the item asks for, cut into runs of whole rows."""
    for axis, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        stored = stored.narrowed(axis, start, length)
    if stored.shape != target.shape:
        raise UserError(f"{stored.path} does not hold what .metadata says. Copy the folder again.")
    axis = next((axis for axis, length in enumerate(stored.shape) if length > 1), 0)
    rows = max(1, _PIECE_BYTES // (stored.stride[axis] * ITEM_BYTES[stored.dtype]))
    for number, part in enumerate(target.detach().split(rows, axis) if target.numel() else ()):
        yield _Piece(stored.narrowed(axis, number * rows, part.shape[axis]), part)


def _load(piece: _Piece, manifest: Manifest, buffers: threading.local) -> None:
    """The bytes that are checked are the very ones that are loaded."""
    stored, dtype = piece.stored, dtype_named(piece.stored.dtype)
    start, stop = stored.start, stored.stop
    checksums = manifest.checksums(stored.path)
    begin, end = checksums.with_unchecked_blocks(start, stop) if checksums else (start, stop)
    # torch's kernels count on elements being aligned.
    shift = (begin - start) % dtype.itemsize
    buffer = _buffer(buffers, shift + end - begin, piece.target.device)[shift:]
    data = buffer.numpy().data
    with stored.path.open("rb") as file:
        file.seek(begin)
        if file.readinto(data) != len(data):
            raise Damaged(stored.path, "is cut short")
    if checksums:
        checksums.check(start, stop, data, begin)
    # The device itself leaves out other ranks' columns, and changes the dtype.
    flat = buffer[start - begin : stop - begin].view(dtype).to(piece.target.device)
    piece.target.copy_(flat.as_strided(stored.shape, stored.stride))


def _buffer(buffers: threading.local, size: int, device: torch.device) -> torch.Tensor:
    """A thread keeps its buffer, since fresh memory costs more than the reading does."""
    if len(getattr(buffers, "own", ())) < size:
        is_pinned = device.type != "cpu"
        # torch never gives pinned memory back, so all threads ask for one size.
        capacity = max(size, _BUFFER_BYTES * is_pinned)
        buffers.own = torch.empty(capacity, dtype=torch.uint8, pin_memory=is_pinned)
    return buffers.own[:size]
