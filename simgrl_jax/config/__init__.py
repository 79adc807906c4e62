"""Typed setting groups, presets, algorithm specs and a run's identity. No JAX."""
