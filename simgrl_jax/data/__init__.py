"""Fetches, locates, verifies and caches overlay photographs and background clips. No JAX."""
