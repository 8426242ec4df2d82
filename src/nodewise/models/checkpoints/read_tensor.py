"""Brings one stored tensor into memory, which is given back when the tensor goes."""

import mmap

import torch

from nodewise.models.checkpoints.megatron.shards import Tiled
from nodewise.models.checkpoints.tensor_location import Stored


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def read_stored(stored: Stored) -> torch.Tensor:
    if stored.loaded is not None:
        return stored.loaded
    dtype, skipped = dtype_named(stored.dtype), stored.start % mmap.ALLOCATIONGRANULARITY
    with stored.path.open("rb") as file:
        size = skipped + stored.span * dtype.itemsize
        pages = mmap.mmap(
            file.fileno(), size, access=mmap.ACCESS_COPY, offset=stored.start - skipped
        )
    raw = torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)
    # torch's kernels count on elements being aligned, which those in a file need not be.
    aligned = raw.clone() if skipped % dtype.itemsize else raw
    return aligned.view(dtype).as_strided(stored.shape, stored.stride)


def read_tiled(tensor: Tiled, rows: int) -> torch.Tensor:
    """Its first `rows`. Any others are the vocabulary's padding."""
    whole = torch.empty((rows, *tensor.shape[1:]), dtype=dtype_named(tensor.dtype))
    for tile in tensor.tiles:
        if (kept := min(tile.shape[0], rows - tile.corner[0])) > 0:
            stored = read_stored(tile.locate()).reshape(-1, *tile.shape[1:])
            piece = stored[tile.skipped : tile.skipped + kept]
            if piece.shape == whole.shape:
                return piece
            spans = zip(tile.corner, piece.shape, strict=True)
            whole[tuple(slice(start, start + size) for start, size in spans)] = piece
    return whole
