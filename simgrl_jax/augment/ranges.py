"""Validates the range of floating-point pixels: eagerly if they are concrete, and at run time if they are traced."""

import contextlib
from collections.abc import Iterator

import chex
import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax.augment.validation import check_pixel_dtype

# Wider than 0..1, because `boxes` adds up to 1 on each call, and noise or cubic resizing overshoots.
MINIMUM, MAXIMUM = -0.25, 4.0

_checks_enabled = jax.make_user_context(default_value=True)  # Part of `jit`'s cache key.


@contextlib.contextmanager
def skip_range_checks() -> Iterator[None]:
    """A context manager or decorator that disables the pixel range checks of functions called or traced within it."""
    with _checks_enabled(False):
        yield


def check_unit_range(name: str, array: chex.Array) -> jax.Array:
    """Returns `array` as a JAX array. Raises unless it is uint8, or floating point on the scale 0..1."""
    array = check_pixel_dtype(name, array)
    if array.dtype == jnp.uint8 or not _checks_enabled.value:
        return array
    return _check_extremes(name, array, _compute_extremes(jax.lax.stop_gradient(array)), False)


def check_same_range(frames: jax.Array, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Like `check_unit_range` on both, but two floating-point arrays may both be in 0..255, as a blend is linear."""
    both_floating = all(jnp.issubdtype(array.dtype, jnp.floating) for array in (frames, images))
    if not (both_floating and _checks_enabled.value):
        return check_unit_range("frames", frames), check_unit_range("images", images)
    extremes = [_compute_extremes(jax.lax.stop_gradient(array)) for array in (frames, images)]
    both_in_byte_range = jnp.stack([(low >= 0) & (high > MAXIMUM) & (high <= 255) for low, high in extremes]).all()
    return (
        _check_extremes("frames", frames, extremes[0], both_in_byte_range),
        _check_extremes("images", images, extremes[1], both_in_byte_range),
    )


def _check_extremes(name: str, array: jax.Array, extremes: jax.Array, is_exempt: jax.Array | bool) -> jax.Array:
    """Returns `array` if `is_exempt`, or if its (2,) `extremes` are within `MINIMUM..MAXIMUM`. Raises otherwise."""

    def raise_range_error(extremes: chex.Array) -> None:
        low, high = np.asarray(extremes)
        raise ValueError(
            f"{name} must be uint8 in 0..255 or floating point in 0..1, but is {array.dtype} in {low:g}..{high:g}. "
            "Divide values in 0..255 by 255, and map values in -1..1 with (x + 1) / 2."
        )

    # The comparisons are false for NaN.
    is_valid = ((extremes[0] >= MINIMUM) & (extremes[1] <= MAXIMUM)) | is_exempt
    if not isinstance(is_valid, jax.core.Tracer):
        if not is_valid:
            raise_range_error(extremes)
        return array

    def raise_on_host(extremes: jax.Array) -> jax.Array:
        return jax.pure_callback(raise_range_error, jax.ShapeDtypeStruct((), bool), extremes)

    # Every device must raise, or the others would wait for the failed one in their next collective.
    mesh, call_host = jax.typeof(array).sharding.mesh, raise_on_host
    if axis_names := set(mesh.axis_names) - set(mesh.manual_axes):
        call_host = jax.shard_map(raise_on_host, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names=axis_names)
    # Only invalid input invokes the callback. The result depends on it, so that XLA cannot eliminate it.
    check_passed = jax.lax.cond(is_valid, lambda: is_valid, lambda: is_valid & call_host(extremes))
    return jnp.where(check_passed, array, jnp.nan)


@jax.custom_batching.custom_vmap
def _compute_extremes(array: jax.Array) -> jax.Array:
    """Returns the float32 (2,) minimum and maximum of `array`, including its axes that `vmap` maps over."""
    return jnp.stack([array.min(initial=jnp.inf), array.max(initial=-jnp.inf)]).astype(jnp.float32)


@_compute_extremes.def_vmap
def _compute_batch_extremes(axis_size: int, in_batched: list[bool], array: jax.Array) -> tuple[jax.Array, bool]:
    # A batched predicate would turn `cond` into `select`, which runs the callback for valid input too.
    return _compute_extremes(array), False
