"""Reads a shell script without running any of it."""
