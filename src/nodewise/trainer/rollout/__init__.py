"""Generates answers on the training model, and has them scored."""
