"""Starts ranks on nodes and reports how they ended."""
