"""A stack of unpadded convolution layers with ReLUs between them, and one custom VJP for the entire stack.

The custom VJP allows device-specific backward kernels, saves one residual per layer, and lets guided backpropagation
share the forward pass with the loss.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from simgrl_jax.networks.convolution.kernels import Gate, Kernels, Layer, Strides


@dataclasses.dataclass(frozen=True)
class ConvolutionConfig:
    """Execution options of a stack. They affect its results only through rounding."""

    kernels: Kernels = dataclasses.field(default_factory=Kernels)
    mesh: Mesh | None = None  # has one axis, which shards the batch


def count_microbatches(batch_size: int, max_microbatch_size: int | None) -> int:
    """Returns the minimum number of equal microbatches with at most `max_microbatch_size` samples each."""
    limit = max_microbatch_size or batch_size
    return next(count for count in range(1, batch_size + 1) if batch_size % count == 0 and batch_size <= count * limit)


def convolve_stack(
    layers: list[Layer], frames: jax.Array, strides: Strides, config: ConvolutionConfig
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Applies `layers` to [batch, frame, height, width, channel] frames, in their dtype.

    Returns:
        The [batch, height', width', filters] features, and a function that maps a gradient of that shape to the
        gradient of `frames` by guided backpropagation (Springenberg et al., 2015). Only the features are
        differentiable.
    """
    if not config.kernels.supports_stack(layers, frames, strides, config.mesh.size if config.mesh else 1):
        config = dataclasses.replace(config, kernels=Kernels())
    packed_layers, x, packed_strides = config.kernels.pack_stack(layers, frames, strides)
    *hidden_activations, y = _apply_stack(config, packed_strides, packed_layers, x)

    def backpropagate_guided(gradient: jax.Array) -> jax.Array:
        (y_gradient,) = _apply_transpose(config.kernels.unpack_output, y, gradient)
        constants = lax.stop_gradient((packed_layers, [x, *hidden_activations], y_gradient))
        _, x_gradient = _compute_gradients(config, packed_strides, "guided", *constants)
        return _apply_transpose(
            lambda frames: config.kernels.pack_stack(layers, frames, strides)[1], frames, x_gradient
        )[0]

    return config.kernels.unpack_output(y), backpropagate_guided


def _apply_transpose(
    rearrange: Callable[[jax.Array], jax.Array], x: jax.Array, gradient: jax.Array
) -> tuple[jax.Array]:
    return jax.vjp(rearrange, lax.stop_gradient(x))[1](gradient)


def _map_over_batch(
    config: ConvolutionConfig, function: Callable[..., tuple[Any, Any]], layers: list[Layer], *arrays: Any
) -> Any:
    """Maps `function(layers, *arrays)` over device shards, and over microbatches within each shard.

    `function` returns a pair of pytrees. The first is summed, and the second is concatenated along the batch axis.
    """

    def map_microbatches(layers: list[Layer], arrays: Any) -> Any:
        microbatch_count = count_microbatches(len(jax.tree.leaves(arrays)[0]), config.kernels.microbatch_size)
        if microbatch_count == 1:
            return function(layers, *arrays)
        stacked = jax.tree.map(lambda array: array.reshape(microbatch_count, -1, *array.shape[1:]), arrays)
        summands, results = lax.map(lambda microbatch: function(layers, *microbatch), stacked)
        sums = jax.tree.map(lambda array: array.sum(0), summands)
        return sums, jax.tree.map(lambda array: lax.collapse(array, 0, 2), results)

    if config.mesh is None or config.mesh.size == 1:
        return map_microbatches(layers, arrays)
    (axis,) = config.mesh.axis_names

    # XLA cannot automatically partition a loop over the batch or a Pallas kernel.
    @functools.partial(
        jax.shard_map, mesh=config.mesh, in_specs=(P(), P(axis)), out_specs=(P(), P(axis)), check_vma=False
    )
    def map_shards(layers: list[Layer], arrays: Any) -> Any:
        summands, results = map_microbatches(layers, arrays)
        return lax.psum(summands, axis), results

    return map_shards(layers, arrays)


def _compute_activations(
    config: ConvolutionConfig, strides: Strides, layers: list[Layer], x: jax.Array
) -> list[jax.Array]:
    """Returns the output of every layer."""

    def run_forward(layers: list[Layer], x: jax.Array) -> tuple[None, list[jax.Array]]:
        outputs = []
        for index, layer in enumerate(layers):
            x = config.kernels.apply_layer(x, layer, strides[index], relu=index < len(layers) - 1)
            outputs.append(x)
        return None, outputs

    return _map_over_batch(config, run_forward, layers, x)[1]


def _compute_gradients(
    config: ConvolutionConfig,
    strides: Strides,
    gate: Gate,
    layers: list[Layer],
    inputs: list[jax.Array],
    gradient: jax.Array,
) -> tuple[list[Layer], jax.Array]:
    """Returns the gradients of the layers and of the first input. Under `jit`, XLA eliminates an unused one."""

    def run_backward(
        layers: list[Layer], inputs: list[jax.Array], gradient: jax.Array
    ) -> tuple[list[Layer], jax.Array]:
        layer_gradients: list[Layer] = []
        for index in reversed(range(len(layers))):
            operands = inputs[index], layers[index], strides[index], gradient
            layer_gradients.insert(0, config.kernels.compute_layer_gradient(*operands))
            gradient = config.kernels.compute_input_gradient(*operands, gate if index else "none")
        return layer_gradients, gradient

    return _map_over_batch(config, run_backward, layers, inputs, gradient)


def _apply_stack_forward(
    config: ConvolutionConfig, strides: Strides, layers: list[Layer], x: jax.Array
) -> tuple[list[jax.Array], Any]:
    outputs = _compute_activations(config, strides, layers, x)
    return outputs, (layers, [x, *outputs[:-1]])


def _apply_stack_backward(
    config: ConvolutionConfig, strides: Strides, residuals: Any, gradients: list[jax.Array]
) -> tuple[list[Layer], jax.Array]:
    # `convolve_stack` stops the gradients of the hidden activations, so only the last cotangent is nonzero.
    layers, inputs = residuals
    return _compute_gradients(config, strides, "relu", layers, inputs, gradients[-1])


_apply_stack = jax.custom_vjp(_compute_activations, nondiff_argnums=(0, 1))
_apply_stack.defvjp(_apply_stack_forward, _apply_stack_backward)
