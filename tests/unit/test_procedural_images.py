"""The statistics, determinism and memory use of `augment.procedural_images`."""

import jax
import numpy as np
import pytest
from augment_inputs import KEY

from simgrl_jax import augment
from simgrl_jax.augment import procedural


@pytest.fixture(scope="module")
def images():
    return np.asarray(augment.procedural_images(KEY, 200, (48, 64)))


def test_procedural_images_are_unique_and_deterministic_per_key(images):
    assert (images.shape, images.dtype) == ((200, 48, 64, 3), np.uint8)
    assert len(images) % (procedural.CHUNK_PIXEL_COUNT // (48 * 64)), "the last chunk must be partial"
    assert images.std(axis=(1, 2)).min() > 0
    np.testing.assert_array_equal(augment.procedural_images(KEY, 200, (48, 64)), images)
    other_images = np.asarray(augment.procedural_images(jax.random.key(1), 200, (48, 64)))
    assert len({image.tobytes() for image in [*images, *other_images]}) == 400


def test_procedural_images_have_natural_color_statistics(images):
    variances, axes = np.linalg.eigh(np.cov(images.reshape(-1, 3).T))
    assert 0.85 < variances[2] / variances.sum() < 0.97
    assert abs(axes[:, 2] @ [1, 1, 1]) / 3**0.5 > 0.99  # The first principal axis is luminance.
    assert abs(axes[:, 1] @ [1, 0, -1]) / 2**0.5 > 0.95  # The second is red-blue.
    low_quantile, high_quantile = np.quantile(images.mean(axis=(1, 2, 3)), [0.05, 0.95])
    assert 25 < low_quantile < 70 and 185 < high_quantile < 230


def test_procedural_images_have_natural_power_spectrum_and_gradient_kurtosis(images):
    luma = images.mean(axis=-1)
    rows = (luma - luma.mean(axis=2, keepdims=True)) * np.hanning(64)
    power = (np.abs(np.fft.rfft(rows)) ** 2).mean(axis=(0, 1))
    slope, _ = np.polyfit(np.log(np.arange(2, 24)), np.log(power[2:24]), 1)
    assert -2.6 < slope < -1.6  # The 1D slope is about 1 greater than the 2D slope.
    differences = np.diff(luma, axis=2)
    kurtosis = (differences**4).mean(axis=(1, 2)) / (differences**2).mean(axis=(1, 2)) ** 2
    assert np.median(kurtosis) > 6  # Gaussian noise has kurtosis 3.


def test_procedural_temporary_memory_is_small_relative_to_large_output():
    compiled = jax.jit(augment.procedural_images, static_argnums=(1, 2)).lower(KEY, 8192, 120).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 4
