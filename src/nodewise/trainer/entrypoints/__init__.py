"""A module for each kind of task that a rank can be given."""
