"""The run directory: its record, logs, checkpoints and policy file, and their format migrations."""
