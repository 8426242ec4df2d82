"""What runs in a rank. Nothing here imports Snakemake, Optuna or MLflow."""
