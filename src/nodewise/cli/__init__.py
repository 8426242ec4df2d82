"""The nodewise command."""
