"""The model that a rank trains and generates with."""
