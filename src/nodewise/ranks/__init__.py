"""What a rank runs. Nothing here imports Snakemake, Optuna or MLflow."""
