"""Finds the model and the data that a config names, and identifies them by content."""
