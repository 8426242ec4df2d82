"""Reads data files as records."""
