"""All that the loop, the methods, the decoder, saving and evaluation know of a model.

A backend implements these classes, and `backends.py` chooses one. Ranks call every method alike.
If the weight of a `Head` has a `main_grad`, its gradient is added there and autograd gets a
placeholder (`kernels/weight_gradients.py`), which that backend must ignore.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nodewise.core.config.schema import Config
from nodewise.core.specs.adapters import Adapters
from nodewise.core.specs.architecture import Architecture
from nodewise.data.images.sample_images import Images
from nodewise.models import costs
from nodewise.trainer.distributed import ProcessGroups
from nodewise.trainer.model.attention import KVCache
from nodewise.trainer.model.context_parallel import own_stretch
from nodewise.trainer.model.head import Head
from nodewise.trainer.packing import Pack, round_up
from nodewise.trainer.timers import Clock

# What the last stage makes of the final hidden states, which are [tokens, hidden].
Finish = Callable[[Head, Tensor], Tensor]
# A micro-batch's share of the loss, from its number and the hidden states at its targets.
Loss = Callable[[int, Head, Tensor], Tensor]
# Each row's next token from its logits, and whether every row has ended.
Draw = Callable[[Tensor], tuple[Tensor, bool]]
# The phases that a backend times on the clock: a rank's own passes, and its idling in an update.
COMPUTE, OPTIMIZER_WAIT = "compute", "optimizer's wait"


class Schedule(abc.ABC):
    """Runs a rank's micro-batches forward and backward, with gradient accumulation."""

    @abc.abstractmethod
    def padded_length(self, tokens: int) -> int:
        """The length to which a pack of so many tokens is to be padded."""

    @abc.abstractmethod
    def forward_backward(self, packs: list[Pack], loss: Loss) -> Tensor:
        """Sum the gradients over the packs and over the replicas, dividing by nothing.

        A reporting rank gets the sum of its packs' losses, and any other rank 0.
        """

    def metrics(self) -> dict[str, float | None]:
        """What the passes since the last call have shown of the model. The host waits for it."""
        return {}


class Snapshot(abc.ABC):
    """The weights and the optimizer's state in host memory, to be written as training goes on."""

    @abc.abstractmethod
    def take(self, folder: Path, step: int) -> None: ...

    @abc.abstractmethod
    def write(self, folder: Path, group: dist.ProcessGroup) -> None:
        """Write this rank's part. It runs on another thread, so it may use no group but this."""

    @abc.abstractmethod
    def release(self) -> None: ...


class Optimizer(abc.ABC):
    """AdamW with its schedule of learning rates."""

    @property
    @abc.abstractmethod
    def lr(self) -> float:
        """The rate of the coming step."""

    @abc.abstractmethod
    def zero_gradients(self) -> None: ...

    @abc.abstractmethod
    def step(self) -> Tensor:
        """Clip and update. Returns the gradient's norm before clipping, without waiting for it."""

    @abc.abstractmethod
    def advance(self) -> None:
        """To the next step's rate. All updates within a step share theirs."""

    @abc.abstractmethod
    def params_gathered(self) -> AbstractContextManager[None]:
        """Within it `Model.infer` has the current weights."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Gather the last update's weights, and leave the model fit for use without this."""

    @abc.abstractmethod
    def load(self, folder: Path, step: int) -> None:
        """Take up the state of the checkpoint of that step, saved at any layout."""

    @abc.abstractmethod
    def make_snapshot(self) -> Snapshot:
        """It must not keep the optimizer alive, as it is written during the last evaluation."""


class OwnGeneration(NamedTuple):
    """Generation by a model's own code, with its own cache."""

    # From the prompts, the most further tokens, what draws each of those, and the images.
    generate: Callable[[Sequence[Sequence[int]], int, Draw, Sequence[Images | None]], None]
    # Whether the prompts of one call may differ in length.
    pads_prompts: bool


class Model(abc.ABC):
    """This rank's part of a model."""

    vocab_size: int
    _architecture: Architecture
    # So many of the last, if not all.
    _trained_layers: int | None = None
    # Under LoRA, all that is trained. Its checkpoints hold nothing else.
    adapters: Adapters | None = None
    # Whether a CUDA graph can hold a pass of `infer`.
    can_be_recorded = True
    takes_images = False
    # If passes heed a pack's `Routes`: the layers and the experts a token that those have.
    routes_shape: tuple[int, int] | None = None
    # None if our decoder can run the model. Otherwise it generates by its own code.
    own_generation: "OwnGeneration | None" = None

    def __init__(self, groups: ProcessGroups, dtype: torch.dtype, device: torch.device) -> None:
        self.groups, self.layout, self.dtype, self.device = groups, groups.layout, dtype, device
        self.data_rank = self.layout.coordinate(dist.get_rank(), "data")
        self.is_reporting_rank = self.layout.is_reporting_rank(dist.get_rank())
        # Context parallel ranks generate apart, so answers are dealt to the copies of the weights.
        self.copy_number = self.layout.copy_of(dist.get_rank())
        self.reports_answers = self.layout.reports_answers(dist.get_rank())
        # The count of a rank's tokens must be a multiple of this.
        self.token_multiple = self.layout.sequence_shards * (8 if device.type == "cuda" else 1)

    @abc.abstractmethod
    def load(self, folder: Path) -> None:
        """Load the weights of a checkpoint, saved at any layout.

        Under LoRA, the base model's checkpoint also puts the adapters back to their start.
        """

    @abc.abstractmethod
    def parameters(self) -> Iterator[torch.nn.Parameter]: ...

    @abc.abstractmethod
    def for_training(
        self, config: Config, total_steps: int, clock: Clock
    ) -> tuple[Schedule, Optimizer]:
        """Freeze and recompute as the config says. Call it once the model has its weights.

        The model keeps neither result, so their memory is free again for a last evaluation.
        """

    @abc.abstractmethod
    def infer(self, pack: Pack, finish: Finish, cache: KVCache | None = None) -> Tensor | None:
        """Take a pack through every stage, with no gradient. The last stage gets the result.

        It does not split the pack, so each context parallel rank may give another.
        """

    def infer_targets(self, pack: Pack, finish: Finish) -> Tensor | None:
        """As `infer`, but with the pack split as in training, and finished at its targets."""
        return self.infer(*self.split(pack, finish))

    def split(self, pack: Pack, at_targets: Finish) -> tuple[Pack, Finish]:
        """This rank's tokens, and what hands `at_targets` the states at their targets."""
        own = own_stretch(pack, self.groups.of["context"])

        def finish(head: Head, hidden: Tensor) -> Tensor:
            head = dataclasses.replace(head, stretch=own.stretch)
            return at_targets(head, own.at_targets(hidden))

        return own, finish

    def padded_length(self, tokens: int) -> int:
        """For a pack of so many tokens that is to be `split`."""
        return round_up(tokens, self.token_multiple * self.layout.context)

    @abc.abstractmethod
    def kv_shapes(self) -> dict[int, tuple[int, int]]:
        """By layer: the KV heads that this rank has, and their size."""

    def step_flops(self, lengths: Sequence[int], targets: int) -> int:
        """The useful work of training on sequences of these lengths, over all ranks."""
        if self.adapters:
            return costs.adapted_step_flops(self._architecture, lengths, targets)
        return costs.step_flops(self._architecture, lengths, targets, self._trained_layers)

    def forward_flops(self, lengths: Sequence[int], targets: int) -> int:
        return costs.forward_flops(self._architecture, lengths, targets)

    @abc.abstractmethod
    def in_step(self) -> AbstractContextManager[None]:
        """Within it, copies may run unequal numbers of passes. They do nothing else together."""

    def position_shift(self, prompt: Sequence[int], images: Images) -> int:
        """What is added to the index of each token after the prompt, for its rotary position.

        With M-RoPE an image takes fewer positions than it has tokens.
        """
        raise NotImplementedError("this backend takes no images")

    def trained_weights(self) -> list[Tensor]:
        """This rank's part of them. They may be wider than `dtype`."""
        return [weight for weight in self.parameters() if weight.requires_grad]

    @contextlib.contextmanager
    def holding(self, values: Iterable[Tensor]) -> Iterator[None]:
        """Within it, outside an update, the `trained_weights` have these values."""
        weights = self.trained_weights()
        own = [weight.data for weight in weights]
        try:
            for weight, value in zip(weights, values, strict=True):
                weight.data = value
            self.weights_changed()
            yield
        finally:
            for weight, value in zip(weights, own, strict=True):
                weight.data = value
            self.weights_changed()

    def weights_changed(self) -> None:  # noqa: B027
        """Whatever the backend has made from the trained weights is out of date."""

    def dtype_in_passes(self, weight: Tensor) -> torch.dtype:
        """What passes round one of the `trained_weights` to."""
        return weight.dtype

    def infer_chunk(
        self,
        number: int,
        pack: Pack,
        finish: Finish,
        cache: KVCache,
        received: Tensor | None = None,
    ) -> Tensor:
        """One of this stage's chunks, on what the chunk before gave. Nothing is sent or received.

        Only pipelines need it, and `empty_chunk_input`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no pipeline stages")

    def empty_chunk_input(self, tokens: int) -> Tensor:
        """For this rank to receive the hidden states of a pack of that length."""
        raise NotImplementedError(f"{type(self).__name__} has no pipeline stages")

    def idle_buffers(self) -> list[Tensor]:
        """Bytes that only an update uses. Until the next one starts, anything may be kept there."""
        return []

    def scratch_buffers(self) -> list[Tensor]:
        """Memory that `infer` uses and may later replace. A CUDA graph of it must keep them."""
        return []
