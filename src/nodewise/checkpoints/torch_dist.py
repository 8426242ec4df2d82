"""Reads and writes Megatron's `torch_dist` format, a tensor at a time, in a single process."""

import io
import pickle
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.utils.serialization import config as serialization

from nodewise.errors import UserError
from nodewise.models.architecture import Architecture
from nodewise.models.tensors import EMBEDDING, HEAD, Fused, Shape, check_tensors, fused_tensors
from nodewise.storage.files import write_json

_LINEAR_LAYERS = (
    *("self_attention.linear_qkv", "self_attention.linear_proj"),
    *("mlp.linear_fc1", "mlp.linear_fc2"),
)


def _stacked_shape(tensor: Fused, model: Architecture) -> Shape:
    return tensor.shape if tensor.layer is None else (model.num_hidden_layers, *tensor.shape)


def _offset(tensor: Fused) -> Shape:
    corner = (0,) * len(tensor.shape)
    return corner if tensor.layer is None else (tensor.layer, *corner)


def write_torch_dist(
    folder: Path,
    model: Architecture,
    dtypes: Mapping[str, torch.dtype],
    read: Callable[[Fused], torch.Tensor],
) -> None:
    items, tensors = [], {}
    for tensor in fused_tensors(model):
        offset = torch.Size(_offset(tensor))
        size = torch.Size(tensor.shape if tensor.layer is None else (1, *tensor.shape))
        data = TensorWriteData(
            ChunkStorageMetadata(offset, size),
            TensorProperties(dtypes[tensor.key]),
            torch.Size(_stacked_shape(tensor, model)),
        )
        items.append(WriteItem(MetadataIndex(tensor.key, offset), WriteItemType.SHARD, None, data))
        tensors[tensor.key, offset] = tensor
    # A strict load wants the place where Transformer Engine would keep each layer's FP8 state.
    layers = model.num_hidden_layers
    for name in _LINEAR_LAYERS:
        for layer in range(layers):
            index = MetadataIndex(f"decoder.layers.{name}._extra_state/shard_{layer}_{layers}")
            items.append(WriteItem(index, WriteItemType.BYTE_IO))

    class OnDemand(dcp.DefaultSavePlanner):
        def create_local_plan(self) -> SavePlan:
            return SavePlan(items)

        def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
            if write_item.tensor_data is None:
                torch.save([None], empty := io.BytesIO())
                return empty
            chunk = write_item.tensor_data.chunk
            return read(tensors[write_item.index.fqn, chunk.offsets]).view(chunk.sizes)

    # With one file for all, or copy-ahead, torch would keep the tensors that it has written.
    writer = dcp.FileSystemWriter(
        folder, single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0
    )
    # No loader checks the CRC of a torch file, which takes a third of the writing time.
    with (
        warnings.catch_warnings(action="ignore"),
        serialization.patch({"save.compute_crc32": False}),  # type: ignore[attr-defined]
    ):
        dcp.save(
            {}, storage_writer=writer, planner=OnDemand(flatten_state_dict=False), no_dist=True
        )
    torch.save({}, folder / "common.pt")
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    write_json(folder / "metadata.json", backends | {f"{key}_version": 1 for key in backends})


class TorchDistWeights:
    """The model in a checkpoint saved at any layout. Optimizer state is passed over."""

    def __init__(self, folder: Path, model: Architecture) -> None:
        self._folder = folder
        metadata = _read_metadata(folder)
        self._files = metadata.storage_data
        self._stored = {
            key: entry
            for key, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)
            and not key.startswith(("optimizer.", "chained_"))
            and "_extra_state" not in key
        }
        found = {key: tuple(entry.size) for key, entry in self._stored.items()}
        # Training pads the vocabulary so that it divides among tensor parallel ranks.
        for key in found.keys() & {EMBEDDING, HEAD}:
            found[key] = (min(found[key][0], model.vocab_size), *found[key][1:])
        expected = {t.key: _stacked_shape(t, model) for t in fused_tensors(model)}
        check_tensors(expected, found, str(folder))

    def dtype(self, tensor: Fused) -> torch.dtype:
        return self._stored[tensor.key].properties.dtype

    def read(self, tensor: Fused) -> torch.Tensor:
        shape = tensor.shape if tensor.layer is None else (1, *tensor.shape)
        corner = _offset(tensor)
        whole = torch.empty(shape, dtype=self.dtype(tensor))
        filled = 0
        for chunk in self._stored[tensor.key].chunks:
            into, out_of = [], []
            for start, size, at, length in zip(
                corner, shape, chunk.offsets, chunk.sizes, strict=True
            ):
                low, high = max(start, at), min(start + size, at + length)
                into.append(slice(low - start, high - start))
                out_of.append(slice(low - at, high - at))
            if all(axis.start < axis.stop for axis in into):
                piece = self._load(tensor.key, chunk).reshape(chunk.sizes)[tuple(out_of)]
                if piece.shape == whole.shape:
                    return piece.reshape(tensor.shape)
                whole[tuple(into)] = piece
                filled += piece.numel()
        if filled != whole.numel():
            raise UserError(f"{self._folder} lacks part of {tensor.key}.")
        return whole.view(tensor.shape)

    def _load(self, key: str, chunk: ChunkStorageMetadata) -> torch.Tensor:
        place = self._files[MetadataIndex(key, chunk.offsets)]
        path = self._folder / place.relative_path
        try:
            piece: torch.Tensor
            if place.offset == 0 and place.length == path.stat().st_size:
                piece = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            else:
                with path.open("rb") as file:
                    window: Any = dcp.FileSystemReader(self._folder)._slice_file(file, place)
                    piece = torch.load(window, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as error:
            raise UserError(f"{path} is damaged; cannot read {key}: {error}") from None
        return piece


class _MetadataUnpickler(pickle.Unpickler):
    """`.metadata` is a pickle, so it could run any code. This builds only plain records."""

    _RECORDS = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.planner")
    _OTHERS = frozenset(
        {
            "torch.Size",
            "torch.serialization._get_layout",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
            "pathlib.PosixPath",
            "pathlib._local.PosixPath",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self._OTHERS:
            return super().find_class(module, name)
        if module in ("torch", *self._RECORDS) and name.isidentifier():
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and found.__module__ in self._RECORDS
            if is_record or isinstance(found, torch.dtype):
                return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which could run code")


def _read_metadata(folder: Path) -> dcp.Metadata:
    path = folder / ".metadata"
    try:
        with path.open("rb") as file:
            metadata: dcp.Metadata = _MetadataUnpickler(file).load()
    except (OSError, EOFError, pickle.UnpicklingError, AttributeError) as error:
        raise UserError(f"cannot read {path}: {error}.") from None
    return metadata
