"""The random augmentations under `jit`, `vmap` and `grad`, and on both paths of `map_stacks`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_inputs import KEY, RANDOM_FUNCTIONS, make_random_pixels, to_float64

from simgrl_jax import augment
from simgrl_jax.augment import batching, filters, jitter


def test_random_jitter_and_boxes_are_identity_only_for_zero_strength_and_count():
    def apply_augmentations(frames):
        jittered = jax.vmap(lambda strength: augment.random_color_jitter(KEY, frames, strength))(jnp.arange(2.0))
        return *jittered, *(augment.random_boxes(KEY, frames, count) for count in (0, 3))

    frames = make_random_pixels((1, 2, 4, 5, 3), np.uint8)
    is_identity = [np.array_equal(result, frames) for result in jax.jit(apply_augmentations)(frames)]
    assert is_identity == [True, False, True, False]


def test_random_functions_compose_under_vmap_and_gradient_matches_finite_difference():
    def apply_pipeline(key, frames, image):
        keys = jax.random.split(key, 4)
        frames = augment.random_crop(keys[0], augment.random_shift(keys[1], frames, pad=1), (3, 4))
        return augment.random_convolution(keys[2], augment.shifted_random_overlay(keys[3], frames, image, max_shift=1))

    keys = jax.random.split(KEY, 2)
    frames = make_random_pixels((2, 2, 5, 6, 1))
    images = make_random_pixels((2, 7, 8, 1), seed=1)
    mapped, unmapped = jax.jit(jax.vmap(apply_pipeline)), jax.jit(apply_pipeline)
    np.testing.assert_allclose(mapped(keys, frames, images)[1:], unmapped(keys[1], frames[1:], images[1]), atol=1e-6)

    gradients = jax.jit(jax.grad(lambda *inputs: mapped(keys, *inputs).sum(), argnums=(0, 1)))(frames, images)
    steps = make_random_pixels(frames.shape, seed=2) / 200, make_random_pixels(images.shape, seed=3) / 200
    upper_sum, lower_sum = (
        to_float64(mapped(keys, frames + sign * steps[0], images + sign * steps[1])).sum() for sign in (1, -1)
    )
    slope = sum(np.vdot(gradient, step) for gradient, step in zip(gradients, steps, strict=True))
    assert slope == pytest.approx((upper_sum - lower_sum) / 2, rel=2e-3)


def test_vectorized_accelerator_path_matches_sequential_cpu_path(monkeypatch):
    def apply_augmentations():
        frames = make_random_pixels((2, 3, 2, 5, 6, 3))
        return jax.jit(lambda: augment.random_convolution(KEY, augment.random_color_jitter(KEY, frames)))()

    cpu_result = apply_augmentations()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, cpu, default: default(*operands))
    for module in (filters, jitter):
        monkeypatch.setattr(module, "map_stacks", batching.map_stacks.__wrapped__)
    np.testing.assert_allclose(apply_augmentations(), cpu_result, atol=1e-5)


@pytest.mark.parametrize("name", RANDOM_FUNCTIONS)
def test_single_image_is_treated_as_one_frame_stack(name):
    function, image = RANDOM_FUNCTIONS[name], make_random_pixels((8, 10, 3), np.uint8)
    actual, expected = jax.jit(lambda: (function(KEY, frames=image), function(KEY, image[None])[0]))()
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_vmap_supplies_batch_axis_only_if_frames_are_mapped():
    keys, frames = jax.random.split(KEY, 2), make_random_pixels((2, 4, 8, 10, 3))
    expected = np.concatenate([augment.random_shift(key, stack[None]) for key, stack in zip(keys, frames, strict=True)])
    for function in (augment.random_shift, jax.jit(augment.random_shift)):
        np.testing.assert_array_equal(jax.vmap(function)(keys, frames), expected)
        with pytest.raises(ValueError, match="batch of images or one stack"):
            jax.vmap(function, (0, None))(keys, frames[0])
    gradient = jax.value_and_grad(lambda key, stack: augment.random_shift(key, stack, 0).sum(), argnums=1)
    np.testing.assert_array_equal(jax.vmap(jax.jit(gradient))(keys, frames)[1], 1)
    with pytest.raises(ValueError, match="batch of images or one stack"):
        jax.jit(gradient)(KEY, frames[0])
