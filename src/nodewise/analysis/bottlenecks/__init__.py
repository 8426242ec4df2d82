"""Says which phase of a step loses time, why, and what to change."""
