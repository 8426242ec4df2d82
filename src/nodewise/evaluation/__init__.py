"""Validation loss and the accuracy of generated answers."""
