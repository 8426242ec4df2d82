"""Megatron-LM's arguments and log."""
