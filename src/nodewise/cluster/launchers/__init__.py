"""The ways to start a script on each node: srun, SSH, or a platform's variables."""
