"""Training: a run's validation and startup, the loop, and the trainer's state."""
