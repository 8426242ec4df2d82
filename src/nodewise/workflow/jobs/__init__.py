"""What the leader of each stage's job does."""
