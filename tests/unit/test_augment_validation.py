"""Errors of `simgrl_jax.augment` for invalid arguments and layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_inputs import FRAMES, IMAGES, KEY, RANDOM_FUNCTIONS, make_coordinate_frames, make_random_pixels

from simgrl_jax import augment


def test_out_of_bounds_velocity_raises_if_concrete_and_is_clamped_if_traced():
    frames, image = np.zeros((3, 1, 1, 2), np.uint8), make_coordinate_frames(1, 1, 9, 9)[0, 0]
    window_corners = augment.shifted_overlay(frames, image, (2, -2), 1)
    assert window_corners[:, 0, 0].tolist() == [[4, 4], [6, 2], [8, 0]]
    with pytest.raises(ValueError, match=r"velocity .* contains -3"):
        jax.jit(lambda frames: augment.shifted_overlay(frames, image, (0, -3)))(frames)
    window_corners = jax.jit(augment.shifted_overlay)(frames, image, jnp.array([3, -3]), 1)
    assert window_corners[:, 0, 0].tolist() == [[4, 4], [7, 1], [8, 0]]


PAIRS = np.zeros((2, 2), int)
INVALID_CALLS = {
    "3 channels for color_jitter": lambda: augment.color_jitter(FRAMES[..., :1]),
    "order must be from 0 to 3": lambda: augment.color_jitter(FRAMES, order=(1, 2, 3, 4)),
    "sides must be integers": lambda: augment.boxes(FRAMES, PAIRS, np.ones(2), np.ones((2, 3, 3))),
    r"degrees must have shape \(2,\)": lambda: augment.rotate(FRAMES, np.ones(3)),
    "indices must be from 0 to 0": lambda: augment.choice(FRAMES, [jnp.asarray], 1),
    "must return uint8": lambda: augment.choice(FRAMES, [augment.to_float], 0),
    "Put channels last": lambda: augment.random_shift(KEY, np.moveaxis(FRAMES, -1, 2)),
    "split_frames unpacks": lambda: augment.random_convolution(KEY, np.zeros((2, 8, 10, 9))),
    "frames must have shape": lambda: augment.center_crop(FRAMES[0, 0, 0], 4),
    "frames must be uint8": lambda: augment.rotate(FRAMES.astype(np.int32), 0),
    "images must be uint8": lambda: augment.overlay(FRAMES, IMAGES.astype(bool)),
    "like frames": lambda: augment.overlay(FRAMES, IMAGES[..., :1]),
    r"images must have shape \(12, 14, 3\)": lambda: augment.overlay(FRAMES[0], IMAGES),
    "need at least 8 x 10": lambda: augment.overlay(FRAMES, IMAGES[:, :7]),
    "need at least 12 x 14": lambda: augment.shifted_random_overlay(KEY, FRAMES, IMAGES[:, :, :13], max_shift=1),
    "alpha must be from 0 to 1": lambda: augment.overlay(FRAMES, IMAGES, 1.5),
    "contains nan": lambda: augment.overlay(FRAMES, IMAGES, float("nan")),
    "velocity must be integers": lambda: augment.shifted_overlay(FRAMES, IMAGES, PAIRS / 2),
    "offsets must have shape": lambda: augment.shift(FRAMES, np.zeros((3, 2), int)),
    "needs a frame axis": lambda: augment.shift(FRAMES[:, 0], PAIRS),
    "colors must be uint8": lambda: augment.boxes(FRAMES, PAIRS, np.ones(2, int), np.full((2, 3, 3), 200.0)),
    "kernels must have shape": lambda: augment.convolution(FRAMES, np.zeros((2, 1, 1, 3, 3))),
    "corners must be from": lambda: augment.crop(FRAMES, (5, 0), 4),
    "larger than the frames": lambda: augment.random_crop(KEY, FRAMES, 9),
    "pad must be an integer": lambda: augment.random_shift(KEY, FRAMES, -1),
    "static under jit": lambda: jax.jit(augment.center_crop)(FRAMES, 4),
    "stacked must have shape": lambda: augment.split_frames(np.zeros((8, 10, 8))),
    "dtype must be floating": lambda: augment.to_float(FRAMES, jnp.uint8),
    "count must be an integer": lambda: augment.procedural_images(KEY, 0, 8),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_descriptive_error(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize("name", RANDOM_FUNCTIONS)
@pytest.mark.parametrize(
    "shape, message",
    [
        ((4, 8, 10, 3), r"batch of images or one stack.*frames\[:, None\]"),
        ((2, 3, 8, 10), "Put channels last"),
        ((3, 8, 10), "Put channels last"),
        ((2, 8, 10, 9), "split_frames"),
        ((2, 8, 10, 3, 3), "Move the frame axis"),
    ],
)
def test_random_functions_reject_other_layouts(name, shape, message):
    with pytest.raises(ValueError, match=message):
        RANDOM_FUNCTIONS[name](KEY, make_random_pixels(shape))
    with pytest.raises(ValueError, match=message):
        jax.jit(RANDOM_FUNCTIONS[name])(KEY, make_random_pixels(shape))
