"""Trains many runs with one command, locally or on Slurm. Each run has its own process."""
