"""The steps of GRPO: advantages, the clipped loss and the updates."""
