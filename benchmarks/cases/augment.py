"""Benchmarks of every function of `simgrl_jax.augment` under `jit`, and its dm_pix equivalent where one exists."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import Cases
from benchmarks.timing import sample_seconds
from simgrl_jax import augment
from simgrl_jax.augment.squares import sample_squares


def _time_jitted(function: Callable[..., jax.Array], *arguments: Any) -> list[float]:
    compiled = jax.jit(function)
    return sample_seconds(lambda: compiled(*arguments).block_until_ready())


def _generate_stack_cases(batch_size: int, height: int, width: int) -> Cases:
    generator = np.random.default_rng(0)
    key = jax.random.key(0)
    input_description = f"{batch_size} x 3 x {height} x {width}"
    frames = jnp.asarray(generator.integers(0, 256, (batch_size, 3, height, width, 3), np.uint8))
    images = jnp.asarray(generator.integers(0, 256, (batch_size, height + 36, width + 36, 3), np.uint8))
    pairs, crop_size = jnp.asarray(generator.integers(0, 5, (batch_size, 2))), (height - 16, width - 16)
    flips = [partial(jnp.flip, axis=axis) for axis in (-3, -2)]
    random_transforms = augment.random_shift, augment.random_boxes
    calls: dict[str, tuple[Any, ...]] = {
        "shift": (augment.shift, frames, pairs),
        "random_shift": (augment.random_shift, key, frames),
        "crop": (lambda frames, corners: augment.crop(frames, corners, crop_size), frames, pairs),
        "random_crop": (lambda key, frames: augment.random_crop(key, frames, crop_size), key, frames),
        "center_crop": (lambda frames: augment.center_crop(frames, crop_size), frames),
        "convolution": (augment.convolution, frames, jax.random.normal(key, (batch_size, 3, 3, 3, 3))),
        "random_convolution": (augment.random_convolution, key, frames),
        "overlay": (augment.overlay, frames, images),
        "shifted_overlay": (augment.shifted_overlay, frames, images, pairs),
        "shifted_random_overlay": (augment.shifted_random_overlay, key, frames, images),
        "rotate": (augment.rotate, frames, 30.0),
        "random_rotation": (augment.random_rotation, key, frames),
        "color_jitter": (augment.color_jitter, frames, 1.2, 0.8, 1.5, 0.1),
        "random_color_jitter": (augment.random_color_jitter, key, frames),
        "boxes": (augment.boxes, frames, *sample_squares(key, frames.shape, 50, 2.0)),
        "random_boxes": (augment.random_boxes, key, frames),
        "choice": (lambda frames, indices: augment.choice(frames, flips, indices), frames, pairs[:, 0] % 2),
        "random_choice": (lambda key, frames: augment.random_choice(key, frames, random_transforms), key, frames),
        "join_frames": (augment.join_frames, frames),
        "split_frames": (augment.split_frames, augment.join_frames(frames)),
        "to_float": (augment.to_float, frames),
    }
    for name, call in calls.items():
        yield f"augment.{name}", input_description, _time_jitted(*call)

    if importlib.util.find_spec("dm_pix"):
        import dm_pix

        def crop_with_dm_pix(key: jax.Array, stacks: jax.Array, crop_size: tuple[int, int]) -> jax.Array:
            crop_batch = jax.vmap(lambda key, stack: dm_pix.random_crop(key, stack, (3, *crop_size, 3)))
            return crop_batch(jax.random.split(key, batch_size), stacks)

        def shift_with_dm_pix(key: jax.Array, stacks: jax.Array) -> jax.Array:
            return crop_with_dm_pix(
                key, jnp.pad(stacks, [(0, 0), (0, 0), (4, 4), (4, 4), (0, 0)], "edge"), (height, width)
            )

        yield (
            "dm_pix.random_crop",
            input_description,
            _time_jitted(lambda key, stacks: crop_with_dm_pix(key, stacks, crop_size), key, frames),
        )
        yield (
            "dm_pix.random_crop after padding, as a shift",
            input_description,
            _time_jitted(shift_with_dm_pix, key, frames),
        )
        yield (
            "dm_pix.center_crop",
            input_description,
            _time_jitted(lambda x: jax.vmap(lambda stack: dm_pix.center_crop(stack, *crop_size))(x), frames),
        )


def generate_cases(scratch: Path) -> Cases:
    yield from _generate_stack_cases(1, 64, 64)
    yield from _generate_stack_cases(256, 96, 128)
    for count in (16, 1024):
        seconds = _time_jitted(lambda key, count=count: augment.procedural_images(key, count, 120), jax.random.key(0))
        yield "augment.procedural_images", f"{count:,} x 120 x 120", seconds
