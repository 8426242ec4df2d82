"""Predicts, explains and reports a run. It starts none."""
