"""Slurm's commands, and the resources that a job asks for."""
