"""Decides and checks all that a command will do, and freezes it."""
