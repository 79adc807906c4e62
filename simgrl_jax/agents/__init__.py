"""The agent as a pytree, one SAC update, and the algorithms that are made of its parts."""
