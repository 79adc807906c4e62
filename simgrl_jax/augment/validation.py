"""Argument validation. It raises `ValueError`, at trace time under `jit`, and adds nothing to the compiled program."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

Size = int | tuple[int, int]

# Grayscale to RGBA. A longer last axis indicates a channels-first array, or frames concatenated along their channels.
MAX_CHANNELS = 4


def check_pixel_dtype(name: str, array: chex.Array) -> jax.Array:
    """Returns `array` as a JAX array. Raises unless it is uint8 or floating point."""
    array = jnp.asarray(array)
    if array.dtype != jnp.uint8 and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"{name} must be uint8 in 0..255 or floating point in 0..1, not {array.dtype}. Convert values in 0..255 "
            "with astype(uint8), and divide others by their maximum possible value."
        )
    return array


def check_stack_layout(frames: chex.Array) -> jax.Array:
    """Returns `frames` as a JAX array. Raises unless its layout is (..., frame, height, width, channel)."""
    frames = jnp.asarray(frames)
    if frames.ndim < 4 or frames.shape[-1] > MAX_CHANNELS or 0 in frames.shape[-4:]:
        raise ValueError(
            f"frames must have shape (..., frame, height, width, channel) with 1 to {MAX_CHANNELS} channels, not "
            f"{frames.shape}. Put channels last; split_frames unpacks frames that are concatenated along the channels."
        )
    if frames.shape[-2] <= MAX_CHANNELS < min(frames.shape[-4:-2]):
        raise ValueError(
            f"frames must have shape (..., frame, height, width, channel), but {frames.shape} would be "
            f"{frames.shape[-4]} frames of width {frames.shape[-2]}. Move the frame axis before the height."
        )
    return frames


def broadcast_to_stacks(name: str, array: chex.Numeric, frames: jax.Array, item_shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts `array`, which has one item of `item_shape` per stack, to the batch axes of `frames`."""
    array, expected_shape = jnp.asarray(array), frames.shape[:-4] + item_shape
    is_broadcastable = (
        len(item_shape) <= array.ndim <= len(expected_shape)
        and array.shape[array.ndim - len(item_shape) :] == item_shape
        and all(size in (1, expected) for size, expected in zip(array.shape[::-1], expected_shape[::-1], strict=False))
    )
    if not is_broadcastable:
        hint = " A batch of images needs a frame axis: frames[:, None]." if frames.ndim == 4 else ""
        raise ValueError(
            f"{name} must have shape {expected_shape} for frames of shape {frames.shape}, not {array.shape}.{hint}"
        )
    return jnp.broadcast_to(array, expected_shape)


def broadcast_integers(
    name: str, array: chex.Array | tuple[int, ...], frames: jax.Array, item_shape: tuple[int, ...]
) -> jax.Array:
    """Like `broadcast_to_stacks`, but requires an integer dtype and returns int32."""
    array = broadcast_to_stacks(name, jnp.asarray(array), frames, item_shape)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers, not {array.dtype}.")
    return array.astype(jnp.int32)


def check_bounds(
    name: str, values: chex.Numeric | tuple[int, ...], minimum: chex.Numeric, maximum: chex.Numeric, reason: str
) -> None:
    """Raises unless `minimum <= values <= maximum`. Traced `values` are not checked."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return
    concrete_values = np.asarray(values)
    out_of_bounds = concrete_values[~((minimum <= concrete_values) & (concrete_values <= maximum))]
    if out_of_bounds.size:
        raise ValueError(f"{name} must be from {minimum} to {maximum} {reason}, but contains {out_of_bounds[0]}.")


def check_static_integer(name: str, value: int, minimum: int) -> int:
    """Returns `value` as an `int`. Raises unless it is a static integer of at least `minimum`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, static under jit, not {value!r}.")
    return int(value)


def parse_size(size: Size) -> tuple[int, int]:
    """Returns `size`, an integer or a pair of integers, as `(height, width)`."""
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return check_static_integer("size", height, 1), check_static_integer("size", width, 1)
