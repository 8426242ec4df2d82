"""The trainer, on Megatron-Core."""
