"""Runs a checkpoint's pickles, for a user who has asked for that."""

import io
import pickle
import types
from pathlib import Path
from typing import Any

import torch

from nodewise.models.checkpoints.tensor_location import Stored
from nodewise.models.checkpoints.torch_archive import ZIP_MAGIC, Pickles, reading
from nodewise.models.checkpoints.unpickler import placeholder_class, torch_name


def pickles_for(trust: bool) -> Pickles:
    return _TrustedPickles() if trust else Pickles()


class _TrustedPickles(Pickles):
    def plain(self, path: Path) -> Any:
        with reading(path), path.open("rb") as file:
            return _Unpickler(file).load()

    def saved(self, path: Path, start: int = 0, length: int | None = None) -> Any:
        module = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
        with reading(path), path.open("rb") as file:
            maps = length is None and file.read(4) == ZIP_MAGIC
            file.seek(start)
            source = path if length is None else io.BytesIO(file.read(length))
            return _wrapped(torch.load(source, "cpu", module, weights_only=False, mmap=maps), path)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            # Trust does not install the packages that the checkpoint was made with.
            return placeholder_class(module, name)


def _wrapped(value: Any, path: Path) -> Any:
    if isinstance(value, torch.Tensor):
        shape = tuple(value.shape)
        return Stored(path, 0, torch_name(value.dtype), shape, value.stride(), value.detach())
    if isinstance(value, dict):
        return {key: _wrapped(inner, path) for key, inner in value.items()}
    return value
