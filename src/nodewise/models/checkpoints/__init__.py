"""Hugging Face and Megatron checkpoints, and conversion between them."""
