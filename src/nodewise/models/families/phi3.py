"""Phi-3: Llama, whose projections are stored joined."""

from nodewise.models.families.base import Family
from nodewise.models.families.dense import dense_layers

FAMILY = Family(
    "phi3",
    "Phi3ForCausalLM",
    dense_layers,
    {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    window_switch=None,
    # To Phi-3, `yarn` is another name for `longrope`.
    only={"resid_pdrop": 0, "embd_pdrop": 0, "rope_type": "default"},
    modules={
        **{f"self_attn.{x}_proj": "self_attn.qkv_proj" for x in "qkv"},
        **{f"mlp.{x}_proj": "mlp.gate_up_proj" for x in ("gate", "up")},
    },
    adopted_code=frozenset({"configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM"}),
)
