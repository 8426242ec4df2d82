"""Llama 2 and 3, and the many models that keep their config."""

from nodewise.models.families.base import Family
from nodewise.models.families.dense import dense_layers

FAMILY = Family("llama", "LlamaForCausalLM", dense_layers, {"max_position_embeddings": 2048})
