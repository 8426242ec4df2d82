"""The model families that convert and train. A new one is one entry."""

from dataclasses import dataclass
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
}
