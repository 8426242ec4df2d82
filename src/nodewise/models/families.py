"""The model families that convert and train. A new one is one entry; see docs/extending.md."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    architecture: str
    # What transformers assumes where config.json is silent.
    defaults: dict[str, Any]
    qkv_bias: bool = False
    qk_norm: bool = False
    # The config.json switch that turns `sliding_window` on; None if it is on whenever it is set.
    window_switch: str | None = "use_sliding_window"
    # Its own settings that change the maths, each with the only value that is implemented.
    only: dict[str, Any] = field(default_factory=dict)
    # Llama's name for a module of a layer, and its own. Those that share one are stacked by rows.
    modules: dict[str, str] = field(default_factory=dict)
    # The `auto_map` of its official checkpoints, whose code transformers has since taken in.
    adopted_code: frozenset[str] = frozenset()


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        window_switch=None,
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, qk_norm=True),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        window_switch=None,
        # To Phi-3, `yarn` is another name for `longrope`.
        only={"resid_pdrop": 0, "embd_pdrop": 0, "rope_type": "default"},
        modules={
            **{f"self_attn.{x}_proj": "self_attn.qkv_proj" for x in "qkv"},
            **{f"mlp.{x}_proj": "mlp.gate_up_proj" for x in ("gate", "up")},
        },
        adopted_code=frozenset({"configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM"}),
    ),
}
