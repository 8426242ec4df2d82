"""The logic behind the Snakemake rules. Nothing here imports torch."""
