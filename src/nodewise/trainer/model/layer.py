"""The transformer layer: Megatron's parallel linear layers, joined by our kernels.

It keeps the modules and names of Megatron's stock layer, so checkpoints are interchangeable.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nodewise.trainer.compat import current_weight
from nodewise.trainer.kernels.choose import kernels_for
from nodewise.trainer.model.attention import attend
from nodewise.trainer.packing import Pack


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


class Layer(TransformerLayer):
    recompute = "none"
    frozen = False

    def forward(self, hidden_states: Tensor, attention_mask: Pack, **_: Any) -> tuple[Tensor, None]:
        """Megatron hands `attention_mask` through untouched, so it carries the pack."""
        if replay := attention_mask.replay:
            first = self.layer_number == 1
            return replay(hidden_states, attention_mask) if first else hidden_states, None
        if self.frozen:
            with torch.no_grad():
                return self._run(hidden_states, attention_mask), None
        if self.recompute == "full" and torch.is_grad_enabled():
            # The other kind of checkpoint hands Megatron copies of its weights, without their
            # gradient flags. This kind skips the backward pass unless its input wants a gradient.
            x = hidden_states.requires_grad_()
            return checkpoint(
                self._run, x, attention_mask, use_reentrant=True, preserve_rng_state=False
            ), None
        return self._run(hidden_states, attention_mask), None

    def _run(self, x: Tensor, pack: Pack) -> Tensor:
        kernels, eps = kernels_for(x.device), self.config.layernorm_epsilon
        attention, mlp = self.self_attention, self.mlp

        normed = functools.partial(kernels.rms_norm, x, current_weight(self.input_layernorm), eps)
        qkv = self._linear(attention.linear_qkv, normed(), normed)
        groups, dim = attention.num_query_groups_per_partition, self.config.kv_channels
        norms = (attention.q_layernorm, attention.k_layernorm)
        scales = map(current_weight, norms) if self.config.qk_layernorm else (None, None)
        assert pack.rotation is not None
        q, k, v = kernels.split_and_rotate(
            qkv.view(len(qkv), groups, -1, dim), *pack.rotation, *scales, eps
        )
        if pack.cache is None:
            mixed = attend(q, k, v, pack)
        else:
            mixed = pack.cache.attend(self.layer_number, q, k, v, pack)
        update = attention.linear_proj(mixed.reshape(len(mixed), 1, -1))[0]

        gain = current_weight(self.pre_mlp_layernorm)
        x, inner = kernels.add_rms_norm(x, update, gain, eps)
        both = self._linear(
            mlp.linear_fc1, inner, functools.partial(kernels.rms_norm, x, gain, eps)
        )
        gated = functools.partial(kernels.swiglu, both)
        return x + self._linear(mlp.linear_fc2, gated(), gated)

    def _linear(self, linear: torch.nn.Module, x: Tensor, remake: Callable[[], Tensor]) -> Tensor:
        """Under selective recompute, the input is freed now and remade for the backward pass."""
        out: Tensor = linear(x)[0]
        if self.recompute == "selective" and out.requires_grad:
            pending, size = [(x.data, remake)], x.untyped_storage().nbytes()
            x.untyped_storage().resize_(0)

            def restore(_: Tensor) -> None:
                freed, make = pending.pop()
                freed.untyped_storage().resize_(size)
                freed.copy_(make())

            out.register_hook(restore)
        return out


def block_spec(layers: int, qk_norm: bool) -> TransformerBlockSubmodules:
    parts = get_gpt_layer_local_submodules(normalization="RMSNorm", qk_layernorm=qk_norm)
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    attention = parts.self_attention.submodules
    # The stock core attention refuses to be built under sequence parallel, and goes unused.
    attention.core_attention = IdentityOp
    if qk_norm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    spec = ModuleSpec(module=Layer, submodules=parts)
    return TransformerBlockSubmodules(layer_specs=[spec] * layers, layer_norm=RMSNorm)
