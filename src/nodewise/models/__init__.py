"""Model families, parallel layouts, weight names and checkpoint formats."""
