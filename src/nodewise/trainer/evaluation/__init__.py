"""Validation loss, the accuracy of generated answers, and lm-eval's tasks."""
