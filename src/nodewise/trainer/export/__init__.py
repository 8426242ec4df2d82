"""Converts checkpoints and proves the result, and writes the files beside the weights."""
