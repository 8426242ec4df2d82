"""Replays the layers' forward and backward passes from CUDA graphs.

With a small model or short packs, the host launches kernels more slowly than the GPU runs them.
A graph is recorded for each shape of pack. All share their memory, which is safe because without
a pipeline each backward pass ends before the next forward pass begins.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nodewise.trainer import memory
from nodewise.trainer.model.attention import has_flash
from nodewise.trainer.model.gpt import Model
from nodewise.trainer.packing import Pack, round_up

# Packs are padded to a multiple of this, so that there are few shapes.
_MULTIPLE = 256
# Above this many tokens times weights in a layer, a layer's kernels outlast their launching.
_HOST_BOUND = 3e11
_MAX_SHAPES = 48


class LayerGraphs:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._layers = _Stack(model.chunks[0].decoder.layers)
        # A stream of their own: later torch frees a stream's cuBLAS workspace with any graph.
        self._pool = (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._has_run = False
        # The longest pack for which the pool has been granted memory.
        self._room = 0

    @staticmethod
    def can_run(model: Model) -> bool:
        is_whole = model.layout.tensor == model.layout.pipeline == 1 and not model.frozen_layers
        return is_whole and has_flash(model.device, model.dtype, model.architecture.head_dim)

    def padded(self, tokens: int) -> int:
        return round_up(tokens, _MULTIPLE) if self._is_host_bound(tokens) else tokens

    def assign(self, packs: list[Pack]) -> None:
        """Make those packs replay that gain by it. The first update shows what memory is left."""
        for pack in packs if self._has_run else ():
            is_known = self._shape(pack) in self._recordings
            may_record = len(self._recordings) < _MAX_SHAPES and self._is_host_bound(len(pack))
            if is_known or (may_record and self._make_room(len(pack))):
                pack.replay = self._replay
        self._has_run = True

    def _is_host_bound(self, tokens: int) -> bool:
        return tokens * self._model.architecture.layer_weights < _HOST_BOUND

    def _make_room(self, tokens: int) -> bool:
        """The pool keeps a pack's activations for good, beside those of packs run eagerly."""
        if tokens > self._room:
            model = self._model.architecture
            kept = 3 * model.intermediate_size + 8 * model.hidden_size
            needed = tokens * model.num_hidden_layers * kept * self._model.dtype.itemsize
            if 1.5 * needed < memory.spare_at_peak(self._model.device):
                self._room = tokens
        return tokens <= self._room

    def _replay(self, hidden: Tensor, pack: Pack) -> Tensor:
        shape = self._shape(pack)
        if shape not in self._recordings:
            self._recordings[shape] = _Recording(self._layers, hidden, pack, shape, self._pool)
            memory.count_graphs(self._model.device)
        return _Replay.apply(hidden, pack, self._recordings[shape])

    def _shape(self, pack: Pack) -> tuple[int, int, int, bool]:
        """Tokens, room for sequences, a bound on their length, and whether all have that length."""
        if pack.is_even:
            return len(pack), len(pack.lengths), pack.longest, True
        bound = max(1024, 1 << (pack.longest - 1).bit_length())
        return len(pack), self._model.layout.micro_batch_size + 1, bound, False


class _Stack(torch.nn.ModuleList):
    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        for layer in self:
            hidden = layer(hidden, pack)[0]
        return hidden


class _Recording:
    def __init__(self, layers: _Stack, hidden: Tensor, pack: Pack, shape: Any, pool: Any) -> None:
        assert pack.rotation is not None
        self._hidden, self._d_out = torch.zeros_like(hidden), torch.zeros_like(hidden)
        self._rotation = (pack.rotation[0].clone(), pack.rotation[1].clone())
        self._boundaries = pack.boundaries.new_empty(shape[1] + 1)
        self._fill(hidden.detach(), pack)
        fixed = dataclasses.replace(
            pack, boundaries=self._boundaries, rotation=self._rotation, replay=None
        )
        fixed.longest, fixed.is_even = shape[2:]
        # The linear layers add up their own matrices' gradients. The vectors' we add ourselves.
        vectors: dict[str, Any] = {n: p for n, p in layers.named_parameters() if p.ndim == 1}

        def forward() -> tuple[Tensor, list[Tensor]]:
            # Fresh leaves, since the real ones would make the recording wait on another stream.
            inputs = [x.detach().requires_grad_() for x in (self._hidden, *vectors.values())]
            aliases = dict(zip(vectors, inputs[1:], strict=True))
            return torch.func.functional_call(layers, aliases, (inputs[0], fixed)), inputs

        def backward(out: Tensor, inputs: list[Tensor]) -> Tensor:
            d_hidden, *others = torch.autograd.grad(out, inputs, self._d_out)
            totals = [vector.main_grad for vector in vectors.values()]
            gradients = torch.cat(others).float().split([len(total) for total in totals])
            torch._foreach_add_(totals, gradients)
            return d_hidden

        # Compiling and planning cannot be recorded, so rehearse. A zero `d_out` adds nothing.
        backward(*forward())
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        memory_pool, stream = pool
        # Other threads go on meanwhile, such as NCCL's watchdog.
        with torch.cuda.graph(
            self._forward, memory_pool, stream, capture_error_mode="thread_local"
        ):
            out, inputs = forward()
        with torch.cuda.graph(
            self._backward, memory_pool, stream, capture_error_mode="thread_local"
        ):
            self._d_hidden = backward(out, inputs)
        self._out = out.detach()

    def _fill(self, hidden: Tensor, pack: Pack) -> None:
        assert pack.rotation is not None
        for kept, new in zip(
            (self._hidden, *self._rotation), (hidden, *pack.rotation), strict=True
        ):
            kept.copy_(new)
        # Room that the pack does not use holds empty sequences.
        self._boundaries.fill_(len(pack))[: len(pack.boundaries)].copy_(pack.boundaries)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        self._fill(hidden, pack)
        self._forward.replay()
        return self._out.clone()

    def backward(self, d_out: Tensor) -> Tensor:
        self._d_out.copy_(d_out)
        self._backward.replay()
        return self._d_hidden.clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, pack: Pack, recording: _Recording) -> Tensor:
        ctx.recording = recording
        return recording.forward(hidden, pack)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return ctx.recording.backward(gradients[0]), None, None
