"""Rotary frequencies. Megatron's own fix three of Llama 3's four scaling settings."""

import math

import torch

from nodewise.models.architecture import Architecture


def frequencies(model: Architecture) -> torch.Tensor:
    rope = model.rope
    plain = 1.0 / rope.rope_theta ** (torch.arange(0, model.head_dim, 2).float() / model.head_dim)
    if rope.rope_type != "llama3":
        return plain / rope.factor
    # Waves that turn often within the original context stay; slow ones stretch by the factor.
    turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
    band = rope.high_freq_factor - rope.low_freq_factor
    stays = ((turns - rope.low_freq_factor) / band).clamp(0, 1)
    return stays * plain + (1 - stays) * plain / rope.factor
