"""The config, the specs made from it, and files on the shared disk."""
