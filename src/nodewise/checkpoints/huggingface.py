"""Reads and writes Hugging Face weights, a tensor at a time."""

import hashlib
import json
import math
import mmap
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from nodewise.checkpoints import folders
from nodewise.errors import UserError
from nodewise.models.architecture import Architecture
from nodewise.models.tensors import (
    HF_EMBEDDING,
    HF_HEAD,
    Shape,
    check_huggingface_tensors,
    huggingface_shapes,
)
from nodewise.storage.files import write_json

SHARD_BYTES = 5 * 10**9
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class HuggingFaceWeights:
    """A folder of safetensors, checked against its architecture."""

    def __init__(self, folder: Path, model: Architecture) -> None:
        self.folder = folder
        names = folders.safetensors_names(folder, os.listdir(folder), str(folder))
        paths = [folder / name for name in names]
        check_huggingface_tensors(model, folders.safetensors_shapes(paths), str(folder))
        headers = {path: folders.safetensors_header(path) for path in paths}
        self._entries = {
            name: (path, start, entry)
            for path, (header, start) in headers.items()
            for name, entry in header.items()
        }
        has_spare_head = model.tie_word_embeddings and HF_HEAD in self._entries
        if has_spare_head and not torch.equal(self.read(HF_HEAD), self.read(HF_EMBEDDING)):
            raise UserError(
                f"{folder}: config.json ties the embeddings, but {HF_HEAD} differs from"
                f" {HF_EMBEDDING}. Set tie_word_embeddings to false."
            )

    def dtype(self, name: str) -> torch.dtype:
        path, _, entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} is {entry['dtype']}, not {' or '.join(_DTYPES)}.")
        return _DTYPES[entry["dtype"]]

    def read(self, name: str) -> torch.Tensor:
        path, start, entry = self._entries[name]
        first, end = (start + offset for offset in entry["data_offsets"])
        skipped = first % mmap.ALLOCATIONGRANULARITY
        with path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(),
                end - first + skipped,
                access=mmap.ACCESS_COPY,
                offset=first - skipped,
            )
        return torch.frombuffer(pages, dtype=self.dtype(name), offset=skipped).view(entry["shape"])


class RandomWeights:
    """Weights drawn as transformers draws them, each from the seed and its own name alone."""

    def __init__(self, model: Architecture, seed: int) -> None:
        self._model, self._seed = model, seed
        self._shapes = huggingface_shapes(model)

    def dtype(self, name: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self._model.dtype)
        return dtype

    def read(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self._shapes[name])
        if tensor.ndim == 1:
            tensor.fill_(0 if name.endswith(".bias") else 1)
        else:
            digest = hashlib.sha256(f"{self._seed}:{name}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
            tensor.normal_(0, self._model.initializer_range, generator=generator)
        return tensor.to(self.dtype(name))


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def write_safetensors(
    folder: Path,
    tensors: Mapping[str, tuple[Shape, torch.dtype]],
    read: Callable[[str], torch.Tensor],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Stream tensors into shards. The safetensors library would hold a whole shard in memory."""
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    shards: list[dict[str, dict[str, object]]] = []
    filled = total = 0
    for name, (shape, dtype) in tensors.items():
        size = math.prod(shape) * dtype.itemsize
        if not shards or filled + size > shard_bytes:
            shards.append({})
            filled = 0
        offsets = [filled, filled + size]
        shards[-1][name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": offsets}
        filled, total = filled + size, total + size

    files: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        part = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        header = json.dumps({"__metadata__": {"format": "pt"}, **shard}).encode()
        header += b" " * (-len(header) % 8)
        with (folder / f"model{part}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            for name in shard:
                file.write(raw_bytes(read(name)))
                files[name] = f"model{part}.safetensors"
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        write_json(folder / folders.SHARD_INDEX, index)
