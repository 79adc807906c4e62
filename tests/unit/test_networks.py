"""Compares the optimized convolutions with `lax.conv`, and checks the networks' initializers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_convolution import apply_reference_layer, apply_reference_stack, make_random_layers
from updates import jit_unoptimized, make_settings

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.policy_model import make_policy_model
from simgrl_jax.distributed.devices import make_mesh
from simgrl_jax.networks.convolution.cpu import CpuKernels
from simgrl_jax.networks.convolution.kernels import Kernels
from simgrl_jax.networks.convolution.stack import ConvolutionConfig, convolve_stack
from simgrl_jax.networks.decoder import apply_upsampled_layer
from simgrl_jax.networks.initializers import sample_delta_orthogonal, sample_orthogonal
from simgrl_jax.networks.trunk import MEAN_PIXEL
from simgrl_jax.pytrees import flatten_with_paths

# Each layer's (kernel size, input channels, output channels), and the layers' strides.
STACKS = {
    "feature stack": ([(3, 3, 4), (3, 4, 5), (3, 15, 6), (3, 6, 7)], (2, 1, 1, 1)),
    "image stack": ([(3, 9, 5), (3, 5, 4)], (2, 1)),
    "per-frame patches": ([(4, 3, 4), (3, 12, 5)], (4, 1)),
    "stacked patches": ([(3, 9, 4), (3, 4, 5)], (3, 1)),
    "wide": ([(3, 9, 32), (3, 32, 32), (3, 32, 48)], (1, 1, 1)),
    "unit stride": ([(2, 3, 4), (3, 12, 5)], (1, 1)),
    "second stride": ([(2, 3, 16), (3, 16, 4), (3, 12, 5)], (2, 2, 1)),
}


def make_networks(preset="debug", **overrides):
    settings = make_settings(preset, **overrides)
    return make_policy_model(settings, make_algorithm(settings), action_size=2).networks


def assert_singular_values(matrix, expected):
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("stack", "kernels", "device_count"),
    [
        *((stack, CpuKernels(), 1) for stack in STACKS),
        ("feature stack", CpuKernels(min_winograd_channels=1, min_winograd_height=1), 1),
        ("feature stack", Kernels(), 1),
        ("feature stack", CpuKernels(microbatch_size=2), 2),
    ],
)
def test_stack_outputs_and_gradients_match_reference_convolution(stack, kernels, device_count):
    if device_count > len(jax.devices()):
        pytest.skip("needs two devices")
    shapes, strides = STACKS[stack]
    rng = np.random.default_rng(0)
    layers, frames = make_random_layers(rng, shapes), rng.random((20, 3, 21, 26, 3), np.float32)
    config = ConvolutionConfig(kernels, make_mesh(jax.devices(), device_count))
    apply_reference = functools.partial(apply_reference_stack, strides=strides)
    cotangent = rng.standard_normal(jax.eval_shape(apply_reference, layers, frames).shape, np.float32)

    @jax.jit
    def compute_actual(layers, frames):
        features, pullback = jax.vjp(lambda *inputs: convolve_stack(*inputs, strides, config)[0], layers, frames)
        return features, pullback(cotangent), convolve_stack(layers, frames, strides, config)[1](cotangent)

    @jit_unoptimized
    def compute_expected(layers, frames):
        features, pullback = jax.vjp(apply_reference, layers, frames)
        guided_pullback = jax.vjp(lambda frames: apply_reference(layers, frames, guided=True), frames)[1]
        return features, pullback(cotangent), guided_pullback(cotangent)[0]

    with jax.default_matmul_precision("highest"):
        results = compute_actual(layers, frames), compute_expected(layers, frames)
    for actual, expected in zip(*map(jax.tree.leaves, jax.device_get(results)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * abs(expected).max())


def test_upsampled_layer_equals_upsampling_then_convolution():
    rng = np.random.default_rng(1)
    (layer,), x = make_random_layers(rng, [(3, 4, 5)]), rng.standard_normal((2, 3, 6, 4), np.float32)
    upsampled = np.pad(x.repeat(2, axis=1).repeat(2, axis=2), [(0, 0), (1, 1), (1, 1), (0, 0)])
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(apply_upsampled_layer, static_argnums=2)(x, layer, ConvolutionConfig(CpuKernels()))
        np.testing.assert_allclose(actual, apply_reference_layer(upsampled, layer, 1), atol=1e-5)


@pytest.mark.parametrize("trunk", ["feature", "image"])
def test_trunk_has_the_output_shape_of_the_paper(trunk):
    networks, frames = make_networks("paper", trunk=trunk), jax.ShapeDtypeStruct((5, 3, 84, 84, 3), jnp.uint8)
    assert jax.eval_shape(networks.encode, networks.get_shapes()[0].trunk, frames).shape == (5, 21, 21, 32)


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (5, 5), (3, 3, 2, 4)])
def test_orthogonal_initializer_has_unit_singular_values(shape):
    kernel = np.asarray(sample_orthogonal(jax.random.key(0), shape))
    assert (kernel.shape, kernel.dtype) == (shape, np.float32)
    assert_singular_values(kernel.reshape(-1, shape[-1]), 1)


def test_orthogonal_initializer_has_no_sign_bias():
    """Without a sign correction, QR would make the first entry of every sample negative."""
    keys = jax.random.split(jax.random.key(0), 400)
    samples = np.asarray(jit_unoptimized(jax.vmap(lambda key: sample_orthogonal(key, (3, 2))))(keys))
    np.testing.assert_allclose((samples > 0).mean(axis=0), 0.5, atol=0.1)


@pytest.mark.parametrize("size", [3, 5])
def test_delta_orthogonal_initializer_has_only_a_center_tap(size):
    kernel = np.asarray(sample_delta_orthogonal(jax.random.key(0), (size, size, 6, 4)))
    assert_singular_values(kernel[size // 2, size // 2], 2**0.5)
    assert np.count_nonzero(kernel) == 6 * 4


@functools.cache
def compile_initializer(**overrides):
    networks = make_networks(layers=3, **overrides)
    return jit_unoptimized(lambda seed: networks.initialize(jax.random.key(seed)))


def test_initial_kernels_are_orthogonal_and_biases_are_zero():
    for path, value in flatten_with_paths(jax.device_get(compile_initializer()(0))).items():
        name = path.rpartition(".")[2]
        if not name.startswith("kernel"):
            np.testing.assert_array_equal(value, name == "scale", err_msg=path)
        elif name == "kernel":
            assert_singular_values(value, 1)
        else:
            assert_singular_values(value[1, 1], 2**0.5)
            assert np.count_nonzero(value) == value[1, 1].size


def test_twin_heads_and_projections_start_with_different_kernels():
    critic, actor = jax.device_get(compile_initializer()(0))
    assert not any(np.allclose(*layer["kernel"]) for layer in critic.heads["twins"].values())
    assert not np.allclose(critic.projection["linear"]["kernel"], actor["projection"]["linear"]["kernel"])


def test_seed_determines_every_initial_kernel():
    first, repeated, other = (flatten_with_paths(jax.device_get(compile_initializer()(seed))) for seed in (0, 0, 1))
    np.testing.assert_equal(repeated, first)
    changed = {path for path in first if not np.allclose(first[path], other[path])}
    assert changed == {path for path in first if "kernel" in path}


def test_strided_layers_use_all_taps_and_patch_layer_is_centered():
    trunk = jax.device_get(compile_initializer(first_stride=3, second_stride=2)(0))[0].trunk
    for kernel in (trunk["kernel0"], trunk["kernel1"]):
        assert kernel.all()
        assert_singular_values(kernel.reshape(-1, kernel.shape[-1]), 2**0.5)
    assert np.count_nonzero(trunk["kernel2"]) == trunk["kernel2"][1, 1].size
    mean_patch = np.full(trunk["kernel0"].shape[:3], MEAN_PIXEL)
    np.testing.assert_allclose(np.tensordot(mean_patch, trunk["kernel0"], 3) + trunk["bias0"], 0, atol=1e-6)


@pytest.mark.parametrize("trunk", ["image", "feature"])
@pytest.mark.parametrize(("color_gain", "blue_gain"), [(8, 1), (1, 12), (2, 3)])
def test_color_gains_equal_scaling_the_chroma_of_the_frames(trunk, color_gain, blue_gain):
    sizes = {"trunk": trunk, "frame_size": 9, "filters": 5}
    default, scaled = make_networks(**sizes), make_networks(**sizes, color_gain=color_gain, blue_gain=blue_gain)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), default.get_shapes()[0].trunk)
    frames = rng.random((2, 3, 9, 9, 3), np.float32)
    axes = np.array([[1, 1, 1], [1, -1, 0], [1, 1, -2]])  # luma, red-green, yellow-blue
    scaled_frames = frames @ np.linalg.inv(axes) * [1, color_gain, color_gain * blue_gain] @ axes
    with jax.default_matmul_precision("highest"):
        expected = jit_unoptimized(default.encode)(params, scaled_frames.astype(np.float32))
        np.testing.assert_allclose(jit_unoptimized(scaled.encode)(params, frames), expected, atol=1e-3)
