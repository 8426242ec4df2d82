"""The KV cache of this rank's layers and heads, with a slot for each running sequence."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nodewise.trainer.kernels.choose import kernels_for
from nodewise.trainer.model.attention import AttentionInputs, causal_attention
from nodewise.trainer.model.interface import Model

# By layer number: [keys and values, slots, KV heads, capacity, dim].
Layers = dict[int, Tensor]


def bytes_per_token(model: Model) -> int:
    """On the stage with the most layers, so that all ranks say the same."""
    stages = (model.kv_shapes(stage).values() for stage in range(model.layout.pipeline))
    return 2 * max(sum(map(math.prod, layers)) for layers in stages) * model.dtype.itemsize


def allocate(model: Model, slots: int, capacity: int) -> Layers:
    def zeros(heads: int, dim: int) -> Tensor:
        shape = (2, slots, heads, capacity, dim)
        if model.device.type != "cpu":
            return torch.zeros(shape, dtype=model.dtype, device=model.device)
        # NumPy's zeros take memory only where they are written.
        raw = np.zeros(math.prod(shape) * model.dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(raw).view(model.dtype).view(shape)

    return {layer: zeros(*sizes) for layer, sizes in model.kv_shapes().items()}


@dataclass
class Prefill:
    """Attends as training does, and copies each prompt to all the slots that share it."""

    layers: Layers
    # For each copied token: its index in the pack, and its slot.
    indices: Tensor
    slots: Tensor

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, inputs: AttentionInputs
    ) -> Tensor:
        positions = inputs.position_ids[self.indices]
        for kept, new in zip(self.layers[layer], (k, v), strict=True):
            kept[self.slots, :, positions] = new[self.indices]
        return causal_attention(q, k, v, inputs)


@dataclass
class Decode:
    """Each of the pack's tokens continues one slot."""

    layers: Layers
    slots: Tensor

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, inputs: AttentionInputs
    ) -> Tensor:
        keys, values = self.layers[layer]
        kernels = kernels_for(q.device)
        return kernels.attend_to_cache(q, k, v, keys, values, self.slots, inputs.position_ids)
