"""What users read of their results."""
