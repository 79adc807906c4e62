"""Imports, copies and fingerprints the user's extensions and environments. No JAX."""
