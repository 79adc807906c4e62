"""The deterministic augmentations, compared with NumPy, SciPy and values from the authors' code."""

import colorsys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference_files
from augment_inputs import KEY, make_random_pixels, to_float64
from scipy import ndimage

from simgrl_jax import augment

# Batch shape, frame count, dtype, and the absolute tolerance on the 0..1 scale.
INPUT_CASES = [
    pytest.param((), 3, jnp.float32, 1e-6, id="unbatched"),
    pytest.param((1,), 1, jnp.uint8, 0.501 / 255, id="one_frame"),
    pytest.param((2, 3), 4, jnp.uint8, 0.501 / 255, id="two_axes"),
    pytest.param((4,), 2, jnp.bfloat16, 1.001 / 512, id="bfloat16"),
]

parametrize_inputs = pytest.mark.parametrize("batch_shape, frame_count, dtype, tolerance", INPUT_CASES)


def make_integer_pairs(low, high, batch_shape):
    return np.random.default_rng(1).integers(low, high + 1, (*batch_shape, 2))


def assert_pixels_close(actual, frames, expected, tolerance):
    assert actual.dtype == frames.dtype
    np.testing.assert_allclose(to_float64(actual), expected, atol=tolerance, rtol=0, strict=True)


@parametrize_inputs
def test_shift_translates_with_edge_padding(batch_shape, frame_count, dtype, tolerance):
    frames = make_random_pixels((*batch_shape, frame_count, 5, 7, 3), dtype)
    offsets = make_integer_pairs(-8, 8, batch_shape)
    expected = np.empty_like(frames)
    for *batch_index, t, y, x in np.ndindex(frames.shape[:-1]):
        dy, dx = offsets[*batch_index] if batch_index else offsets
        expected[*batch_index, t, y, x] = frames[*batch_index, t, min(max(y + dy, 0), 4), min(max(x + dx, 0), 6)]
    assert_pixels_close(jax.jit(augment.shift)(frames, offsets), frames, to_float64(expected), 0)


@parametrize_inputs
def test_crop_uses_one_window_per_stack(batch_shape, frame_count, dtype, tolerance):
    frames = make_random_pixels((*batch_shape, frame_count, 6, 8, 3), dtype)
    corners = make_integer_pairs(0, 3, batch_shape)
    expected = np.empty((*batch_shape, frame_count, 3, 5, 3))
    for batch_index in np.ndindex(batch_shape):
        top, left = corners[batch_index]
        expected[batch_index] = to_float64(frames[batch_index][:, top : top + 3, left : left + 5])
    assert_pixels_close(jax.jit(augment.crop, static_argnums=2)(frames, corners, (3, 5)), frames, expected, 0)


def test_center_crop_rounds_corner_down_for_odd_margin():
    frames = make_random_pixels((2, 3, 7, 10, 3), np.uint8)
    np.testing.assert_array_equal(augment.center_crop(frames, 4), frames[:, :, 1:5, 3:7], strict=True)


@parametrize_inputs
def test_convolution_uses_one_kernel_per_stack(batch_shape, frame_count, dtype, tolerance):
    frames = make_random_pixels((*batch_shape, frame_count, 4, 5, 3), dtype)
    kernels = np.random.default_rng(2).normal(size=(*batch_shape, 3, 3, 3, 3)).astype(np.float32)
    values, logits = to_float64(frames), np.zeros(frames.shape)
    for *batch_index, t, y, x, i, j in np.ndindex(*frames.shape[:-1], 3, 3):
        row, column = min(max(y + i - 1, 0), 3), min(max(x + j - 1, 0), 4)
        logits[*batch_index, t, y, x] += values[*batch_index, t, row, column] @ kernels[*batch_index, i, j]
    assert_pixels_close(jax.jit(augment.convolution)(frames, kernels), frames, 1 / (1 + np.exp(-logits)), tolerance)


@parametrize_inputs
@pytest.mark.parametrize("image_dtype", [np.uint8, np.float32])
def test_shifted_overlay_translates_window_from_image_center(batch_shape, frame_count, dtype, tolerance, image_dtype):
    frames = make_random_pixels((*batch_shape, frame_count, 5, 7, 3), dtype)
    images = make_random_pixels((*batch_shape, 17, 22, 3), image_dtype, seed=1)
    velocity = make_integer_pairs(-2, 2, batch_shape)
    expected = 0.7 * to_float64(frames)
    for *batch_index, t, y, x in np.ndindex(frames.shape[:-1]):
        dy, dx = velocity[*batch_index] if batch_index else velocity
        expected[*batch_index, t, y, x] += 0.3 * to_float64(images[*batch_index, 6 + t * dy + y, 7 + t * dx + x])
    assert_pixels_close(jax.jit(augment.shifted_overlay)(frames, images, velocity, 0.3), frames, expected, tolerance)


def test_overlays_match_reference():
    simgrl, svea = reference_files.load("simgrl"), reference_files.load("svea")
    frames = augment.to_float(simgrl["obs"])
    shifted_result = augment.shifted_overlay(frames, simgrl["overlay_image"], simgrl["overlay_velocity"])
    np.testing.assert_allclose(shifted_result * 255, simgrl["augmented_obs"].astype(np.float32), atol=1e-4)
    static_result = augment.overlay(augment.to_float(svea["obs"]), svea["overlay_image"])
    np.testing.assert_allclose(static_result * 255, svea["augmented_obs"].astype(np.float32), atol=1e-4)


def test_overlay_broadcasts_image_and_uses_per_stack_alpha():
    frames = make_random_pixels((3, 3, 4, 6, 3))
    image = make_random_pixels((7, 8, 3), seed=1)
    alpha = np.array([0.1, 0.5, 0.8])
    expected = np.stack([(1 - alpha[index]) * frames[index] + alpha[index] * image[1:5, 1:7] for index in range(3)])
    assert_pixels_close(augment.overlay(frames, image, alpha), frames, expected, 1e-6)


@pytest.mark.parametrize("dtype", [jnp.uint8, jnp.float32, jnp.bfloat16])
def test_overlay_is_exact_for_alpha_zero_and_one(dtype):
    frames, image = make_random_pixels((2, 20, 30, 3), dtype), make_random_pixels((20, 30, 3), dtype, seed=1)
    jitted_overlay = jax.jit(augment.overlay)
    assert_pixels_close(jitted_overlay(frames, image, 0.0), frames, to_float64(frames), 0)
    assert_pixels_close(jitted_overlay(frames, image, 1.0), frames, to_float64(np.stack([image, image])), 0)


@pytest.mark.parametrize("image, expected", [(np.uint8(255), 255), (np.float32(1.5), 255), (np.float32(-9), 0)])
@augment.skip_range_checks()
def test_uint8_overlay_saturates_instead_of_overflowing(image, expected):
    assert (augment.overlay(np.full((1, 2, 2, 3), 255, np.uint8), np.full((2, 2, 3), image)) == expected).all()


def test_zero_max_shift_gives_static_overlay():
    frames, images = make_random_pixels((2, 3, 5, 7, 3)), make_random_pixels((2, 9, 9, 3), seed=1)
    actual = augment.shifted_random_overlay(KEY, frames, images, max_shift=0)
    assert_pixels_close(actual, frames, (to_float64(frames) + to_float64(images[:, None, 2:7, 1:8])) / 2, 1e-6)


@parametrize_inputs
def test_rotate_interpolates_bilinearly_with_edge_padding(batch_shape, frame_count, dtype, tolerance):
    frames = make_random_pixels((*batch_shape, frame_count, 5, 7, 3), dtype)
    angles = np.random.default_rng(0).uniform(-180, 180, batch_shape)
    expected = np.empty(frames.shape)
    for index in np.ndindex(batch_shape):
        expected[index] = ndimage.rotate(
            to_float64(frames[index]), angles[index], (1, 2), reshape=False, order=1, mode="nearest"
        )
    assert_pixels_close(jax.jit(augment.rotate)(frames, angles), frames, expected, tolerance + 2e-6)


@parametrize_inputs
def test_color_jitter_applies_adjustments_in_order(batch_shape, frame_count, dtype, tolerance):
    frames, rng = make_random_pixels((*batch_shape, frame_count, 3, 4, 3), dtype), np.random.default_rng(0)
    frames[..., 0, 0, :] = frames[..., 0, 0, :1]  # hue is undefined for gray pixels
    amounts, order = rng.uniform(0.3, 1.8, (4, *batch_shape)), rng.random((*batch_shape, 4)).argsort()

    def rotate_hue(pixel, amount):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + amount) % 1, saturation, value)

    expected = to_float64(frames)
    for index in np.ndindex((*batch_shape, frame_count)):
        for adjustment in order[index[:-1]]:
            image, amount = expected[index], amounts[adjustment][index[:-1]]
            luma = image @ [[0.299], [0.587], [0.114]]
            if adjustment == 3:
                expected[index] = np.apply_along_axis(rotate_hue, -1, image, amount)
            else:
                expected[index] = (amount * image + (1 - amount) * [0, luma.mean(), luma][adjustment]).clip(0, 1)
    assert_pixels_close(jax.jit(augment.color_jitter)(frames, *amounts, order), frames, expected, tolerance + 2e-6)


@parametrize_inputs
def test_boxes_are_rasterized_in_order_and_added_to_frames(batch_shape, frame_count, dtype, tolerance):
    frames = make_random_pixels((*batch_shape, frame_count, 5, 7, 3), dtype)
    colors = make_random_pixels((*batch_shape, 6, frame_count, 3), np.uint8, seed=1)
    corners = make_integer_pairs(0, 5, (*batch_shape, 6))
    sides = np.random.default_rng(0).integers(0, 4, (*batch_shape, 6))
    canvas = np.zeros(frames.shape)
    for *index, box in np.ndindex(*batch_shape, 6):
        (top, left), side = corners[*index, box], sides[*index, box]
        canvas[*index, :, top : top + side, left : left + side] = to_float64(colors[*index, box])[:, None, None]
    expected = np.minimum(to_float64(frames) + canvas, 1 if dtype == jnp.uint8 else 2)
    assert_pixels_close(jax.jit(augment.boxes)(frames, corners, sides, colors), frames, expected, 2 * tolerance)


def test_last_box_occludes_earlier_boxes_across_bitmask_words():
    count = 100  # more than three 32-bit words
    corners = np.stack([np.zeros(count, int), np.arange(count)], axis=-1)
    colors = np.arange(1, count + 1, dtype=np.uint8).reshape(count, 1, 1)
    actual = jax.jit(augment.boxes)(np.zeros((1, 1, 150, 1), np.uint8), corners, np.full(count, 40), colors)
    np.testing.assert_array_equal(actual.ravel(), [*range(1, count + 1), *[count] * 39, *[0] * 11])


def test_join_frames_orders_channels_oldest_first_and_split_frames_inverts_it():
    frames = make_random_pixels((2, 4, 5, 7, 3), np.uint8)
    stacked = np.concatenate([frames[:, t] for t in range(4)], axis=-1)
    np.testing.assert_array_equal(augment.join_frames(frames), stacked, strict=True)
    np.testing.assert_array_equal(augment.split_frames(stacked, frames=4), frames, strict=True)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_to_float_scales_only_uint8(dtype):
    expected = (np.arange(256) / 255).astype(dtype)
    assert_pixels_close(augment.to_float(np.arange(256, dtype=np.uint8), dtype), expected, to_float64(expected), 1e-7)
    assert_pixels_close(augment.to_float(np.linspace(0, 1, 256), dtype), expected, to_float64(expected), 1e-7)
