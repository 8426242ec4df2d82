"""torch's fused AdamW on plain tensors, any of which may lie in host memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from nodewise.core.config.sections.train import Train
from nodewise.trainer.model.interface import OPTIMIZER_WAIT, Model
from nodewise.trainer.timers import Clock

# So many elements of an offloaded tensor are on the device at once.
_PIECE = 2**25


class State(NamedTuple):
    """All in fp32, and of one shape."""

    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Update(NamedTuple):
    train: Train
    lr: float
    # How many came before it.
    done: int
    # The gradients are divided by this as they are read.
    scale: Tensor | None

    def apply(self, states: Sequence[State], gradients: Sequence[Tensor], decay: float) -> None:
        """Everything lies on the device."""
        if not states:
            return
        masters, means, squares = map(list, zip(*states, strict=True))
        steps = list(masters[0].new_full((len(states),), self.done).unbind())
        adamw(
            *(masters, list(gradients), means, squares, [], steps),
            fused=True,
            grad_scale=self.scale,
            amsgrad=False,
            beta1=self.train.adam_beta1,
            beta2=self.train.adam_beta2,
            lr=self.lr,
            weight_decay=decay,
            eps=self.train.adam_eps,
            maximize=False,
        )

    def apply_offloaded(
        self, state: State, gradient: Tensor, decay: float, weight: Tensor | None = None
    ) -> None:
        """The state passes through the device in pieces, and so gets the very same numbers.

        `weight` is the model's copy of a master that lies on the host.
        """
        for start in range(0, gradient.numel(), _PIECE):
            span = slice(start, start + _PIECE)
            homes = [part.view(-1)[span] for part in state]
            here = State(*(home.to(gradient.device, non_blocking=True) for home in homes))
            self.apply([here], [gradient.reshape(-1)[span]], decay)
            for home, new in zip(homes, here, strict=True):
                home.copy_(new, non_blocking=True)
            if weight is not None:
                weight.view(-1)[span].copy_(here.master)


def gradient_norm(gradients: Sequence[Tensor], model: Model, clock: Clock) -> Tensor:
    """Over all ranks. Each gives the gradients that no other counts."""
    squares = torch.zeros((), dtype=torch.float64, device=model.device)
    if gradients:
        # On a CPU, an fp32 norm of a large tensor is off in the fourth digit.
        exact = torch.float64 if squares.is_cpu else torch.float32
        squares += torch.stack(torch._foreach_norm(list(gradients), 2, dtype=exact)).square().sum()
    if model.layout.world > 1:
        # Later stages finish their passes first, and idle here.
        with clock.phase(OPTIMIZER_WAIT):
            dist.all_reduce(squares)
    return squares.sqrt().float()


def clipping_scale(norm: Tensor, most: float) -> Tensor | None:
    return ((norm + 1e-6) / most).clamp(min=1) if most else None
