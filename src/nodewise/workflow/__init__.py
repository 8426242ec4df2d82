"""What the Snakemake rules run, and the controlling process on the submitting host."""
