"""The agent on each node: it reports on its host, starts the ranks and watches them."""
