"""Predicts the memory and step time of a layout, with no accelerator, weights or data."""
