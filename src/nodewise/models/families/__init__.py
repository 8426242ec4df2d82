"""The model families that convert and train. None imports torch; see docs/extending.md."""
