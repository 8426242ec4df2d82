"""Writes Megatron's `torch_dist` format, a tensor at a time, in a single process."""

import io
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.utils.serialization import config as serialization

from nodewise.core.specs.architecture import Architecture
from nodewise.core.storage.files import write_json
from nodewise.models.families.base import Shape
from nodewise.models.weight_map import Fused, fused_tensors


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
    for tensor in (tensor for tensor in tensors.values() if tensor.is_linear):
        shard = "0_1" if tensor.layer is None else f"{tensor.layer}_{model.num_hidden_layers}"
        index = MetadataIndex(f"{tensor.key.removesuffix('.weight')}._extra_state/shard_{shard}")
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
