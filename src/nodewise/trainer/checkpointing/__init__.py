"""Saves and loads the weights and the optimizer's state."""
