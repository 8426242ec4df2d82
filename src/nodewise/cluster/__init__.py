"""Starts and watches processes on nodes, and reports how they ended."""
