"""Inputs shared by the tests of `simgrl_jax.augment`."""

import jax
import numpy as np

from simgrl_jax import augment

KEY = jax.random.key(0)
FRAMES, IMAGES = np.zeros((2, 3, 8, 10, 3), np.uint8), np.zeros((2, 12, 14, 3), np.uint8)


def make_random_pixels(shape, dtype=np.float32, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, shape)
    return (values if dtype == np.uint8 else values / 255).astype(dtype)


def to_float64(pixels):
    return np.asarray(pixels).astype(np.float64) / (255 if pixels.dtype == np.uint8 else 1)


def make_coordinate_frames(batch_size, frame_count, height, width):
    """Returns frames whose two channels are each pixel's row and column."""
    grid = np.indices((height, width), np.uint8).transpose(1, 2, 0)
    return np.broadcast_to(grid, (batch_size, frame_count, height, width, 2))


RANDOM_FUNCTIONS = {
    "shift": augment.random_shift,
    "crop": lambda key, frames: augment.random_crop(key, frames, 5),
    "convolution": augment.random_convolution,
    "overlay": lambda key, frames: augment.shifted_random_overlay(
        key, frames, make_random_pixels((30, 30, 3)), max_shift=1
    ),
    "rotation": augment.random_rotation,
    "color_jitter": augment.random_color_jitter,
    "boxes": augment.random_boxes,
    "choice": lambda key, frames: augment.random_choice(key, frames, [augment.random_shift]),
}
