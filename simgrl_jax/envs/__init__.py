"""Environments: simulator backends, test modes, and the worker processes that simulate and render.

The training process imports `pool`, `modes` and `rendering.renderer`, none of which loads MuJoCo or OpenGL. A Brax task
adds `backends.brax_batch`, the only module here that imports JAX. The other backends are imported only by the workers.
"""
