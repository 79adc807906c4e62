"""Maps a function of one frame stack over a batch, with a separate strategy for CPUs."""

from collections.abc import Callable
from functools import partial

import jax


@partial(jax.jit, static_argnums=0)  # so that eager calls do not recompile the loop
def map_stacks(function: Callable[..., jax.Array], frames: jax.Array, *arguments: jax.Array) -> jax.Array:
    """Maps `function`, which preserves a stack's shape, over the batch axes of `frames` and of `arguments`.

    A CPU processes the stacks sequentially, so that the intermediate arrays of `function` stay in its cache.
    """
    batch_rank = frames.ndim - 4
    flattened = [jax.lax.collapse(array, 0, batch_rank) for array in (frames, *arguments)]

    def map_sequentially(*arrays: jax.Array) -> jax.Array:
        return jax.lax.map(lambda operands: function(*operands), arrays)

    result = jax.lax.platform_dependent(*flattened, cpu=map_sequentially, default=jax.vmap(function))
    return result.reshape(frames.shape)
