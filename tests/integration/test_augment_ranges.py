"""Pixel range checks of `simgrl_jax.augment`: eager, under JAX transformations, and on sharded arrays."""

import jax
import numpy as np
import pytest
from augment_inputs import FRAMES, IMAGES, KEY, RANDOM_FUNCTIONS, make_random_pixels

from simgrl_jax import augment

RANGE_DEPENDENT_FUNCTIONS = {
    "to_float": augment.to_float,
    "overlay": lambda frames: augment.overlay(frames, IMAGES[0]),
    "overlay_images": lambda frames: augment.overlay(FRAMES[0] / 255, frames[..., 0, :, :, :].reshape(-1, 10, 3)),
    "shifted_overlay": lambda frames: RANDOM_FUNCTIONS["overlay"](KEY, frames),
    "convolution": lambda frames: augment.random_convolution(KEY, frames),
    "color_jitter": lambda frames: augment.random_color_jitter(KEY, frames),
    "boxes": lambda frames: augment.random_boxes(KEY, frames),
}

TRANSFORMATIONS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "vmap_of_jit": lambda function: jax.vmap(jax.jit(function)),
    "grad": lambda function: jax.grad(lambda frames: function(frames).sum()),
    "jit_of_vmap_of_grad": lambda function: jax.jit(jax.vmap(jax.grad(lambda frames: (function(frames) ** 2).sum()))),
}


@pytest.mark.parametrize("name", RANGE_DEPENDENT_FUNCTIONS)
@pytest.mark.parametrize("low, high", [(0, 255), (-1, 1), (-0.5, 0.5)])
def test_out_of_range_floats_raise_eagerly_and_under_jit(name, low, high):
    function, frames = RANGE_DEPENDENT_FUNCTIONS[name], low + (high - low) * make_random_pixels(FRAMES.shape)
    message = rf"floating point in 0\.\.1, but is float32 in {low}\.\."
    with pytest.raises(ValueError, match=message):
        function(frames)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jax.jit(function)(frames).block_until_ready()


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_range_check_uses_runtime_values_under_every_transformation(name):
    function, frames = TRANSFORMATIONS[name](RANGE_DEPENDENT_FUNCTIONS["convolution"]), make_random_pixels(FRAMES.shape)
    with augment.skip_range_checks():
        expected = function(frames)
    np.testing.assert_allclose(function(frames), expected, atol=1e-6)
    frames[1] *= 255
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"floating point in 0\.\.1"):
        function(frames).block_until_ready()


def test_range_error_is_raised_on_every_device_of_sharded_batch():
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    frames = jax.device_put(make_random_pixels(FRAMES.shape), jax.NamedSharding(mesh, jax.P("batch")))
    function = jax.jit(lambda frames: augment.to_float(frames).max())
    assert function(frames) == 1
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"float32 in 0\.\.255"):
        function(255 * frames).block_until_ready()


def test_only_range_checked_floats_lower_to_callback():
    function = jax.jit(RANGE_DEPENDENT_FUNCTIONS["shifted_overlay"])
    assert "callback" in function.lower(FRAMES / 255).as_text()
    assert "callback" not in jax.jit(augment.random_convolution).lower(KEY, FRAMES).as_text()
    with augment.skip_range_checks():
        assert "callback" not in function.lower(FRAMES / 255).as_text()


def test_overlay_blends_floats_that_are_both_in_0_to_255():
    frames, image = 255 * make_random_pixels((3, 4, 5, 3)), 255 * make_random_pixels((4, 5, 3), seed=1)
    np.testing.assert_allclose(jax.jit(augment.overlay)(frames, image), (frames + image) / 2, rtol=1e-6)
    with pytest.raises(ValueError, match="images must be uint8"):
        augment.overlay(frames.astype(np.uint8), image)


def test_unclipped_boxes_output_passes_range_check():
    frames = augment.boxes(np.ones((3, 2, 2, 3)), np.zeros((1, 2), int), np.array([2]), np.ones((1, 3, 3)))
    np.testing.assert_array_equal(augment.overlay(frames, np.zeros((2, 2, 3))), 1)


@pytest.mark.parametrize("dtype", [np.int32, np.uint16, np.float32, bool])
def test_shift_and_crop_preserve_any_dtype_and_range(dtype):
    frames = make_random_pixels((2, 3, 8, 10, 3), np.uint8)
    function = jax.jit(lambda frames: augment.random_crop(KEY, augment.random_shift(KEY, frames), 5))
    np.testing.assert_array_equal(function(frames.astype(dtype)), function(frames).astype(dtype), strict=True)
