"""Finds the data that a config names, and identifies it by content."""
