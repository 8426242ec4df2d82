"""An RMSNorm on our kernels. Megatron's own refuses sequence parallel without apex."""

from typing import Any

import torch
from torch import Tensor

from nodewise.trainer.kernels.choose import kernels_for


class RMSNorm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        ones = torch.ones(
            hidden_size, dtype=config.params_dtype, device=torch.cuda.current_device()
        )
        self.weight = torch.nn.Parameter(ones)
        # Each rank norms only its own tokens, so Megatron must add the gradients up.
        setattr(self.weight, "sequence_parallel", config.sequence_parallel)  # noqa: B010

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x.device).rms_norm(x, self.weight, self.eps)
