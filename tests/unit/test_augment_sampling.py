"""The parameter distributions of the random augmentations."""

import jax
import numpy as np
import pytest
from augment_inputs import KEY, make_coordinate_frames

from simgrl_jax import augment
from simgrl_jax.augment import jitter, squares


def assert_uniform(pairs, rows, columns):
    unique_pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    assert unique_pairs.tolist() == [[y, x] for y in rows for x in columns]
    assert np.abs(counts - counts.mean()).max() < 4 * counts.mean() ** 0.5


def test_random_shift_samples_uniform_offset_per_stack():
    shifted = jax.jit(augment.random_shift)(KEY, make_coordinate_frames(4000, 2, 9, 9))
    center_pixels = np.asarray(shifted)[:, :, 4, 4].astype(int)
    np.testing.assert_array_equal(center_pixels[:, 0], center_pixels[:, 1])
    assert_uniform(center_pixels[:, 0] - 4, range(-4, 5), range(-4, 5))


def test_random_crop_samples_uniform_corner_per_stack():
    cropped = jax.jit(augment.random_crop, static_argnums=2)(KEY, make_coordinate_frames(1000, 2, 5, 7), 3)
    corners = np.asarray(cropped)[:, :, 0, 0]
    np.testing.assert_array_equal(corners[:, 0], corners[:, 1])
    assert_uniform(corners[:, 0], range(3), range(5))


def test_shifted_random_overlay_samples_uniform_velocity_with_minimum_image_size():
    frames, image = np.zeros((6000, 3, 1, 2, 2), np.uint8), make_coordinate_frames(1, 1, 25, 26)[0, 0]
    overlaid = jax.jit(augment.shifted_random_overlay)(KEY, frames, image, alpha=1.0)
    corners = np.asarray(overlaid)[:, :, 0, 0].astype(int)
    assert (corners[:, 0] == 12).all()
    np.testing.assert_array_equal(corners[:, 2] - corners[:, 1], corners[:, 1] - corners[:, 0])
    assert_uniform(corners[:, 1] - 12, range(-6, 7), range(-6, 7))


def test_random_convolution_samples_standard_normal_kernel_per_stack():
    filtered = np.asarray(jax.jit(augment.random_convolution)(KEY, np.full((2000, 2, 1, 1, 3), 0.25, np.float32)))
    np.testing.assert_allclose(filtered[:, 0], filtered[:, 1], atol=1e-6)
    sums = np.log(filtered / (1 - filtered)) / (0.25 * 27**0.5)  # Sums of 27 taps, scaled to unit variance.
    np.testing.assert_allclose([sums.mean(), sums.std(axis=0).mean()], [0, 1], atol=0.05)


def test_random_rotation_samples_uniform_angle_per_stack():
    rotated = jax.jit(augment.random_rotation)(KEY, make_coordinate_frames(2000, 2, 5, 5).astype(np.float32), 90.0)
    rows, columns = np.moveaxis(np.asarray(rotated)[:, :, 2, 3] - 2, -1, 0)
    np.testing.assert_array_equal(rows[:, 0], rows[:, 1])
    np.testing.assert_allclose(np.sort(np.degrees(np.arctan2(rows, columns)[:, 0])), np.linspace(-90, 90, 2000), atol=6)


def test_sample_jitter_returns_clipped_normals_and_all_permutations():
    *amounts, order = jax.jit(lambda: jitter.sample_jitter(KEY, (4000,), 0.8))()
    quantiles, levels = np.array([-1.645, -0.674, 0.674, 1.645]), [0.05, 0.25, 0.75, 0.95]
    expected = *[np.maximum(1 + 0.4 * quantiles, 0.5)] * 3, (0.32 * quantiles).clip(0, 0.5)
    np.testing.assert_allclose(np.quantile(amounts, levels, axis=1).T, expected, atol=0.04)
    assert np.max(amounts[:2]) == 2 < np.max(amounts[2]) and len(np.unique(order, axis=0)) == 24


def test_sample_squares_returns_in_bounds_squares_mostly_of_size_one():
    corners, sides, colors = map(np.asarray, jax.jit(lambda: squares.sample_squares(KEY, (80, 2, 5, 7, 3), 50, 2.0))())
    assert colors.shape == (80, 50, 2, 3) and (corners + sides[..., None] <= (5, 7)).all()
    assert np.mean(sides == 1) == pytest.approx(0.841, abs=0.02)  # P(z < 1) for a standard normal z
    assert_uniform(corners[sides == 1], range(5), range(7))


def test_random_choice_samples_uniform_transform_per_stack():
    transforms = [lambda key, frames, n=n: frames + n for n in (1, 2, 3)]
    selected = np.asarray(jax.jit(lambda x: augment.random_choice(KEY, x, transforms))(np.zeros((3000, 2, 1, 1, 1))))
    np.testing.assert_array_equal(selected[:, 0], selected[:, 1])
    assert_uniform(np.stack([selected[:, 0].ravel(), np.zeros(3000)], axis=1), (1, 2, 3), (0,))
