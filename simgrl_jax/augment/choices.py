"""Per-stack selection among augmentations."""

import functools
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp

from simgrl_jax.augment.layouts import accept_single_image, check_unambiguous_stacks
from simgrl_jax.augment.validation import broadcast_integers, check_bounds, check_stack_layout


@accept_single_image
def choice(
    frames: chex.Array, transforms: Sequence[Callable[[jax.Array], jax.Array]], indices: chex.Array
) -> jax.Array:
    """Applies `transforms[index]` to each stack. Every transform is evaluated on all stacks.

    Args:
        frames: (..., frame, height, width, channel).
        transforms: Functions of `frames` that preserve its shape and dtype.
        indices: (...) integers. An index out of range raises `ValueError`; a traced one is clamped.
    """
    frames = check_stack_layout(frames)
    if not transforms:
        raise ValueError("transforms must contain at least one function.")
    stack_indices = broadcast_integers("indices", indices, frames, ())[..., None, None, None, None]
    check_bounds("indices", indices, 0, len(transforms) - 1, f"for {len(transforms)} transforms")
    selected = frames
    for index, transform in enumerate(transforms):
        result = jnp.asarray(transform(frames))
        if (result.shape, result.dtype) != (frames.shape, frames.dtype):
            raise ValueError(
                f"transforms[{index}] must return {frames.dtype} {frames.shape}, like frames, "
                f"not {result.dtype} {result.shape}."
            )
        selected = jnp.where(stack_indices >= index, result, selected) if index else result
    return selected


@accept_single_image
def random_choice(
    key: chex.PRNGKey, frames: chex.Array, transforms: Sequence[Callable[[jax.Array, jax.Array], jax.Array]]
) -> jax.Array:
    """Applies `choice` with uniform indices. Each transform is called as `transform(key, frames)`, with its own key."""
    frames = check_unambiguous_stacks(frames)
    index_key, *transform_keys = jax.random.split(key, 1 + len(transforms))
    indices = jax.random.randint(index_key, frames.shape[:-4], 0, len(transforms))
    return choice(frames, list(map(functools.partial, transforms, transform_keys)), indices)
