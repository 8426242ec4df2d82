"""Grouped-query attention: Megatron's parallel linear layers, joined by our kernels."""

import copy
from typing import Any

from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from nodewise.models.families import dense
from nodewise.trainer.kernels.choose import kernels_for
from nodewise.trainer.model.attention import AttentionInputs
from nodewise.trainer.model.megatron.compat import current_weight
from nodewise.trainer.model.megatron.norm import RMSNorm


class GroupedQueryAttention(SelfAttention):
    def __init__(self, described: dense.GroupedQueryAttention, config: Any, **others: Any) -> None:
        config = copy.copy(config)
        config.num_attention_heads, config.num_query_groups = described.heads, described.kv_heads
        config.kv_channels = described.head_dim
        config.add_qkv_bias, config.qk_layernorm = described.qkv_bias, described.qk_norm
        norm = RMSNorm if described.qk_norm else IdentityOp
        parts = SelfAttentionSubmodules(
            linear_qkv=ColumnParallelLinear,
            # The stock one refuses to be built under sequence parallel, and would go unused.
            core_attention=IdentityOp,
            linear_proj=RowParallelLinear,
            q_layernorm=norm,
            k_layernorm=norm,
        )
        super().__init__(config, parts, attn_mask_type=AttnMaskType.causal, **others)

    def forward(self, hidden: Tensor, inputs: AttentionInputs) -> tuple[Tensor, None]:
        config, qkv = self.config, self.linear_qkv(hidden)[0]
        norms = (self.q_layernorm, self.k_layernorm)
        scales = map(current_weight, norms) if config.qk_layernorm else (None, None)
        q, k, v = kernels_for(hidden.device).split_and_rotate(
            qkv.view(len(qkv), self.num_query_groups_per_partition, -1, config.kv_channels),
            *(inputs.cos, inputs.sin, *scales, config.layernorm_epsilon),
        )
        mixed = inputs.attend(self.layer_number - 1, q, k, v)
        return self.linear_proj(mixed.reshape(len(mixed), 1, -1))
