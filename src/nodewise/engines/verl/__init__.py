"""verl's arguments and log."""
