"""Qwen3's dense models: Llama, with a norm on the queries and keys."""

from nodewise.models.families.base import Family
from nodewise.models.families.dense import dense_layers

FAMILY = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    dense_layers,
    {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "head_dim": 128,
    },
    qk_norm=True,
)
