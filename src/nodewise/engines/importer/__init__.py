"""Turns a launch script into a config."""
