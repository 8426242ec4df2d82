"""From users' files to token sequences with loss masks."""
