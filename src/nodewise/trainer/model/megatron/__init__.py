"""The Megatron-Core backend. No other code imports Megatron."""
