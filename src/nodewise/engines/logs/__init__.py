"""Reads what other trainers print as step metrics."""
