"""Training methods, as the config, the data and the planner know them. None imports torch."""
