"""The trainer half of each training method: its batches, its loss and its metrics."""
