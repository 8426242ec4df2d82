"""Runs Optuna sweeps and scaling studies."""
