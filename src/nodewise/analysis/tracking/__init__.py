"""Copies the files that jobs write to MLflow."""
