"""Saves checkpoints while training goes on, and names each once it is whole."""
