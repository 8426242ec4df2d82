"""Keys and values of this rank's layers and heads, with a slot for each running sequence."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nodewise.trainer.kernels.choose import kernels_for
from nodewise.trainer.model.attention import attend
from nodewise.trainer.model.gpt import Model
from nodewise.trainer.packing import Pack

# By layer number: [keys and values, slots, KV heads, capacity, dim].
Layers = dict[int, Tensor]


def bytes_per_token(model: Model) -> int:
    """On the stage with the most layers, so that all ranks say the same."""
    layout, shape = model.layout, model.architecture
    layers = max(sum(layout.chunk_layers[s :: layout.pipeline]) for s in range(layout.pipeline))
    width = 2 * shape.num_key_value_heads // layout.tensor * shape.head_dim
    return layers * width * model.dtype.itemsize


def allocate(model: Model, slots: int, capacity: int) -> Layers:
    heads = model.architecture.num_key_value_heads // model.layout.tensor
    shape = (2, slots, heads, capacity, model.architecture.head_dim)

    def zeros() -> Tensor:
        if model.device.type != "cpu":
            return torch.zeros(shape, dtype=model.dtype, device=model.device)
        # NumPy's zeros take memory only where they are written.
        raw = np.zeros(math.prod(shape) * model.dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(raw).view(model.dtype).view(shape)

    return {layer.layer_number: zeros() for c in model.chunks for layer in c.decoder.layers}


@dataclass
class Prefill:
    """Attends as training does, and copies each prompt to all the slots that share it."""

    layers: Layers
    # For each copied token: its place in the pack, and its slot.
    places: Tensor
    slots: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pack: Pack) -> Tensor:
        positions = pack.positions[self.places]
        for kept, new in zip(self.layers[layer], (k, v), strict=True):
            kept[self.slots, :, positions] = new[self.places]
        return attend(q, k, v, pack)


@dataclass
class Decode:
    """Each of the pack's tokens continues one slot."""

    layers: Layers
    slots: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pack: Pack) -> Tensor:
        keys, values = self.layers[layer]
        kernels = kernels_for(q.device)
        return kernels.attend_to_cache(q, k, v, keys, values, self.slots, pack.positions)
