"""Mistral: Llama, with a sliding window whenever config.json has one."""

from nodewise.models.families.base import Family
from nodewise.models.families.dense import dense_layers

FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    dense_layers,
    {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    window_switch=None,
)
