"""The weights of `model.init: random`."""

import hashlib

import torch

from nodewise.core.specs.architecture import Architecture
from nodewise.core.threads import Progress, no_progress
from nodewise.models.checkpoints.read_tensor import dtype_named
from nodewise.models.families.experts import HF_ROUTER_BIAS
from nodewise.models.weight_map import huggingface_shapes

# torch draws normal numbers 16 at a time, and the last 16 again if that leaves a rest. So pieces
# give the numbers of a single draw, as long as they are multiples of 16 and the last has the rest.
_PIECE = 2**21


def generator_for(seed: int, name: str) -> torch.Generator:
    """For the tensor of this name, whichever rank or thread draws it."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


class RandomWeights:
    """Weights drawn as transformers draws them, each from the seed and its own name alone.

    So any number of threads may draw them, in any order.
    """

    def __init__(self, model: Architecture, seed: int, progress: Progress = no_progress) -> None:
        self._model, self._seed, self._progress = model, seed, progress
        self._shapes = huggingface_shapes(model)

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32 if name.endswith(HF_ROUTER_BIAS) else dtype_named(self._model.dtype)

    def read(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self._shapes[name], dtype=self.dtype(name))
        if tensor.ndim == 1:
            return tensor.fill_(0 if name.endswith((".bias", HF_ROUTER_BIAS)) else 1)
        generator = generator_for(self._seed, name)
        pieces = tensor.view(-1).tensor_split(list(range(_PIECE, tensor.numel() - 15, _PIECE)))
        drawn = torch.empty(max(map(len, pieces)))
        for piece in pieces:
            own = drawn[: len(piece)].normal_(0, self._model.initializer_range, generator=generator)
            piece.copy_(own)
            self._progress()
        return tensor
