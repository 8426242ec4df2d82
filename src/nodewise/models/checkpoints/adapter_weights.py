"""An adapter's tensors: as a run starts with them, merged into a model, and in peft's format."""

from collections.abc import Callable, Collection
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from nodewise.core.specs.adapters import Adapters, adapter_keys
from nodewise.core.storage.files import write_json
from nodewise.core.storage.manifest import seal
from nodewise.errors import UserError
from nodewise.models import peft_files
from nodewise.models.checkpoints.convert import Parts, Weights, untrained_in
from nodewise.models.checkpoints.megatron.distributed import read_tiles
from nodewise.models.checkpoints.random_weights import generator_for
from nodewise.models.checkpoints.read_tensor import dtype_named, read_stored, read_tiled
from nodewise.models.checkpoints.torch_archive import Pickles
from nodewise.models.families.base import Shape
from nodewise.models.families.experts import HF_ROUTER_BIAS

# From a tensor's key and shape. A stored table may have further rows, of padding.
Read = Callable[[str, Shape], Tensor]


def drawn(seed: int) -> Read:
    """As peft draws them, but each from the seed and its own name alone."""

    def read(key: str, shape: Shape) -> Tensor:
        if not key.endswith(".lora_A.weight"):
            return torch.zeros(shape)
        bound = shape[1] ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator_for(seed, key))

    return read


def given(folder: Path, adapters: Adapters) -> Read:
    stored = peft_files.read_peft(folder).tensors
    for name, key in adapters.whole.items():
        if name != key and not torch.equal(read_stored(stored[name]), read_stored(stored[key])):
            raise UserError(
                f"{folder} has trained {name} and {key} apart, but the model ties them. Use a copy"
                " of the model in which they are not tied."
            )
    return lambda key, shape: read_stored(stored[key])


def trained(checkpoint: Path) -> Read:
    """Of either backend."""
    stored = read_tiles(checkpoint, Pickles(), lambda _: True)[0]
    return lambda key, shape: read_tiled(stored[key], shape[0] if shape else 1).reshape(shape)


class Merging:
    def __init__(self, adapters: Adapters, read: Read) -> None:
        self.adapters, self._read, self.dtype = adapters, read, dtype_named(adapters.dtype)
        self._linears = {f"{name}.weight": name for name in adapters.linears}

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """The sum is taken in fp32. It is for the caller to round."""
        if key := self.adapters.whole.get(name):
            return self._read(key, tuple(weight.shape))
        if name not in self._linears:
            return weight
        a, b = (matrix.float() for matrix in self._matrices(name, tuple(weight.shape)).values())
        if self._linears[name] in self.adapters.transposed:
            a, b = b.t(), a.t()
        return weight.float().addmm(b, a, alpha=self.adapters.scale)

    def _matrices(self, name: str, shape: Shape) -> dict[str, Tensor]:
        """In the dtype that training used them in."""
        linear, rank = self._linears[name], self.adapters.rank
        outputs, inputs = shape[::-1] if linear in self.adapters.transposed else shape
        pairs = zip(adapter_keys(linear), [(rank, inputs), (outputs, rank)], strict=True)
        return {key: self._read(key, own).to(self.dtype) for key, own in pairs}

    def write_peft(self, shapes: dict[str, Shape], target: Path) -> None:
        """Into an empty folder. `shapes` are those of all the model's weights."""
        own, tensors = self.adapters, dict[str, Tensor]()
        for name in self._linears:
            tensors |= self._matrices(name, shapes[name])
        for name, key in own.whole.items():
            tensors[name] = self._read(key, shapes[key]).to(self.dtype)
        named = {peft_files.PREFIX + name: t.contiguous().clone() for name, t in tensors.items()}
        save_file(named, target / peft_files.WEIGHTS, {"format": "pt"})
        modules = {name.rpartition(".")[0] for name in (*shapes, *own.whole)}
        config = {
            **{"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": True},
            **{"base_model_name_or_path": own.base_name, "r": own.rank, "lora_alpha": own.alpha},
            **{"lora_dropout": 0.0, "bias": "none", "fan_in_fan_out": bool(own.transposed)},
            "target_modules": _shortest(own.linears, modules),
            "modules_to_save": _shortest({n.rpartition(".")[0] for n in own.whole}, modules)
            or None,
        }
        if own.base_revision:
            config["revision"] = own.base_revision
        if any(name != key for name, key in own.whole.items()):
            config["ensure_weight_tying"] = True
        write_json(target / peft_files.CONFIG, config)
        # The library makes its files private.
        (target / peft_files.WEIGHTS).chmod((target / peft_files.CONFIG).stat().st_mode)
        seal(target)


def _shortest(chosen: Collection[str], modules: Collection[str]) -> list[str]:
    """Their last words, which servers expect, unless peft would take other modules for those."""
    words = {name.rpartition(".")[2] for name in chosen}
    meant = {name for name in modules if name.endswith(tuple(words))}
    return sorted(words if meant == {*chosen} else chosen)


class MergedWeights:
    """A family's weights, with an adapter's added, in the dtype that they were trained in."""

    def __init__(self, base: Weights, merging: Merging) -> None:
        self._base, self._merging, self._untrained = base, merging, untrained_in(base)

    def untrained(self) -> Parts:
        return self._untrained

    def dtype(self, name: str) -> torch.dtype:
        stays = name in self._untrained or name.endswith(HF_ROUTER_BIAS)
        return self._base.dtype(name) if stays else self._merging.dtype

    def read(self, name: str) -> Tensor:
        dtype = self.dtype(name)
        return self._merging.merged(name, self._base.read(name).to(dtype)).to(dtype)
