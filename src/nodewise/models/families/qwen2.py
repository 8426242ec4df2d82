"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from nodewise.models.families.base import Family
from nodewise.models.families.dense import dense_layers

FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    dense_layers,
    {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096},
    qkv_bias=True,
)
