"""The Hopper kernels: executed on a Hopper GPU, and otherwise in Pallas's interpret mode and by lowering for CUDA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_convolution import apply_reference_stack, make_random_layers

from simgrl_jax.errors import Refusal
from simgrl_jax.networks.convolution.kernels import Kernels
from simgrl_jax.networks.convolution.selection import MIN_HOPPER_JAX_VERSION, choose_kernels
from simgrl_jax.networks.convolution.stack import ConvolutionConfig, convolve_stack

if jax.__version_info__ < MIN_HOPPER_JAX_VERSION:
    pytest.skip("the Hopper kernels require a newer JAX", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu

from simgrl_jax.networks.convolution.hopper import HopperKernels

LAYER_SHAPES = {
    "feature stack": [(3, 3, 16), (3, 16, 16), (3, 48, 32), (3, 32, 32)],
    "image stack": [(3, 9, 32), (3, 32, 32)],
}
IS_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def compute_relative_error(actual, expected):
    actual, expected = np.float32(actual), np.float32(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def group_samples(x):
    """Converts [B, 1, H, W, C] to the layout of the Hopper kernels."""
    return x.reshape(-1, 8, *x.shape[2:]).transpose(0, 3, 1, 2, 4).reshape(len(x) // 8, -1, x.shape[2], x.shape[4])


def get_strides(layers):
    return 2, *[1] * (len(layers) - 1)


def convolve_reference(layers, frames):
    """Returns the features and the guided backpropagation function, like `convolve_stack`."""
    strides = get_strides(layers)
    _, guided_vjp = jax.vjp(
        lambda x: apply_reference_stack(layers, x, strides, guided=True), jax.lax.stop_gradient(frames)
    )
    return apply_reference_stack(layers, frames, strides), lambda gradient: guided_vjp(gradient)[0]


class LayoutOnlyKernels(HopperKernels):
    """Uses the Hopper layout with XLA's convolutions, so that it can be tested at float32 precision."""

    def supports_stack(self, *_):
        return True

    def _ungroup_samples(self, x):
        return self.unpack_output(x)[:, None]

    def apply_layer(self, x, *arguments, **options):
        return group_samples(Kernels().apply_layer(self._ungroup_samples(x), *arguments, **options))

    def compute_input_gradient(self, x, layer, stride, gradient, gate):
        return group_samples(
            Kernels().compute_input_gradient(
                self._ungroup_samples(x), layer, stride, self._ungroup_samples(gradient), gate
            )
        )

    def compute_layer_gradient(self, x, layer, stride, gradient):
        return Kernels().compute_layer_gradient(
            self._ungroup_samples(x), layer, stride, self._ungroup_samples(gradient)
        )


@pytest.mark.parametrize("stack", LAYER_SHAPES)
def test_grouped_layout_preserves_outputs_and_gradients(stack):
    rng = np.random.default_rng(0)
    layers, frames = make_random_layers(rng, LAYER_SHAPES[stack]), rng.random((16, 3, 21, 26, 3), np.float32)
    cotangent = rng.standard_normal(jax.eval_shape(lambda: convolve_reference(layers, frames)[0]).shape, np.float32)

    config = ConvolutionConfig(LayoutOnlyKernels(1))
    convolve_grouped = functools.partial(convolve_stack, strides=get_strides(layers), config=config)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_outputs_and_gradients(convolve, layers, frames):
        features, backpropagate_guided = convolve(layers, frames)
        _, vjp = jax.vjp(lambda *inputs: convolve(*inputs)[0], layers, frames)
        return features, vjp(cotangent), backpropagate_guided(cotangent)

    with jax.default_matmul_precision("highest"):
        actual = compute_outputs_and_gradients(convolve_grouped, layers, frames)
        expected = compute_outputs_and_gradients(convolve_reference, layers, frames)
    assert max(jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))) < 1e-5


@pytest.mark.parametrize(
    ("batch_size", "height", "in_channels", "out_channels"),
    [(128, 41, 48, 48), (256, 37, 48, 32), (256, 23, 32, 32), (16, 12, 16, 16)] if IS_HOPPER else [(8, 9, 48, 32)],
)
def test_layer_output_and_gradients_match_xla(batch_size, height, in_channels, out_channels):
    rng = np.random.default_rng(height)
    (layer,) = jax.tree.map(
        lambda array: np.float32(array.astype(jnp.bfloat16)), make_random_layers(rng, [(3, in_channels, out_channels)])
    )
    x = rng.standard_normal((batch_size, 1, height, height + 3, in_channels), np.float32).astype(jnp.bfloat16)
    gradient = rng.standard_normal((batch_size, 1, height - 2, height + 1, out_channels), np.float32).astype(
        jnp.bfloat16
    )

    @functools.partial(jax.jit, static_argnums=0)
    def run_forward_and_backward(kernels, x, gradient):
        input_gradients = [
            kernels.compute_input_gradient(x, layer, 1, gradient, gate) for gate in ("none", "relu", "guided")
        ]
        return (
            kernels.apply_layer(x, layer, 1, True),
            input_gradients,
            kernels.compute_layer_gradient(x, layer, 1, gradient),
        )

    with jax.default_matmul_precision("highest"):
        y, input_gradients, layer_gradient = run_forward_and_backward(Kernels(), np.float32(x), np.float32(gradient))
    inputs = group_samples(x), group_samples(gradient)
    if IS_HOPPER:
        actual, first_row = run_forward_and_backward(HopperKernels(jax.devices()[0].core_count), *inputs), 0
    else:
        # Interpret mode does not support the negative row offsets that the first strip's input gradient reads.
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
            actual, first_row = jax.block_until_ready(run_forward_and_backward(HopperKernels(2), *inputs)), 64
    assert compute_relative_error(actual[0], group_samples(y)) < 3e-3
    for actual_gradient, expected_gradient in zip(actual[1], map(group_samples, input_gradients), strict=True):
        assert compute_relative_error(actual_gradient[:, first_row:], expected_gradient[:, first_row:]) < 3e-3
    assert max(map(compute_relative_error, actual[2], layer_gradient)) < 1e-4


def test_supported_stack_lowers_to_mosaic_and_unsupported_stack_falls_back_to_xla():
    layers = make_random_layers(np.random.default_rng(0), LAYER_SHAPES["image stack"])
    config = ConvolutionConfig(HopperKernels(132))

    def find_lowered_operations(batch_size, dtype):
        gradient = jax.jit(jax.grad(lambda *inputs: convolve_stack(*inputs, get_strides(layers), config)[0].sum()))
        traced = gradient.trace(layers, jax.ShapeDtypeStruct((batch_size, 3, 84, 84, 3), dtype))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return "mosaic_gpu" in text, "stablehlo.convolution" in text

    assert find_lowered_operations(16, jnp.bfloat16) == (True, False)
    assert find_lowered_operations(20, jnp.bfloat16) == find_lowered_operations(16, jnp.float32) == (False, True)


@pytest.mark.skipif(not IS_HOPPER, reason="requires a Hopper GPU")
def test_auto_selects_hopper_kernels_on_hopper_gpu():
    assert isinstance(choose_kernels("auto", jax.devices()[0], "bfloat16"), HopperKernels)


def test_verification_rejects_kernels_with_incorrect_results():
    class UngatedKernels(LayoutOnlyKernels):
        def compute_input_gradient(self, x, layer, stride, gradient, gate):
            return super().compute_input_gradient(x, layer, stride, gradient, "none")

    LayoutOnlyKernels(1).verify_against_xla()
    with pytest.raises(Refusal, match="--kernels xla"):
        UngatedKernels(1).verify_against_xla()
