"""Train language models on a cluster, from one YAML file."""
