"""What runs on a node when the trainer is another framework's."""
