"""The toy family's MLP."""

import torch
from megatron.core.transformer.module import MegatronModule

from nodewise.trainer.model.megatron.mlp import SwiGLU


class Blend(MegatronModule):
    def __init__(self, described, config, **others):
        super().__init__(config)
        self.expert0, self.expert1 = (SwiGLU(described.expert, config, **others) for _ in range(2))
        made = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}
        self.router = torch.nn.Parameter(torch.empty(2, config.hidden_size, **made))
        # Each rank routes only its own tokens, so Megatron must add the gradients up.
        self.router.sequence_parallel = config.sequence_parallel

    def forward(self, hidden):
        shares = (hidden @ self.router.t()).float().softmax(dim=-1).to(hidden.dtype)
        first, second = self.expert0(hidden)[0], self.expert1(hidden)[0]
        return shares[..., :1] * first + shares[..., 1:] * second, None
