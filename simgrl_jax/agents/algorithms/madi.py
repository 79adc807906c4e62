"""MaDi (Grooten et al., 2024): SVEA with a learned soft mask on each frame, which only the critic's loss trains."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from simgrl_jax.agents.components import make_default_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.convolution.kernels import Layer
from simgrl_jax.networks.convolution.stack import ConvolutionConfig, convolve_stack
from simgrl_jax.networks.initializers import sample_delta_orthogonal


class Masker(nn.Module):
    filters: int
    downsampling: int

    @nn.compact
    def __call__(self, frames: jax.Array, convolution: ConvolutionConfig) -> jax.Array:
        """[B, T, H, W, C] frames to a [B, T, H, W, 1] mask in (0, 1), computed for each frame separately."""
        size, factor = frames.shape[2], self.downsampling
        x = jax.lax.collapse(frames, 0, 2)
        if factor > 1:  # average pooling
            x = jnp.pad(x, [(0, 0), (0, -size % factor), (0, -size % factor), (0, 0)], "edge")
            x = sum(x[:, row::factor, column::factor] for row, column in np.ndindex(factor, factor))  # type: ignore[assignment]
            x /= factor**2
        for index, filters in enumerate((self.filters, self.filters, 1)):
            layer = Layer(
                self.param(f"kernel{index}", sample_delta_orthogonal, (3, 3, x.shape[-1], filters)),
                self.param(f"bias{index}", nn.initializers.zeros, (filters,)),
            )
            padded = jnp.pad(nn.relu(x) if index else x, [(0, 0), (1, 1), (1, 1), (0, 0)])
            x = convolve_stack([layer], padded[:, None], (1,), convolution)[0]
        mask = nn.sigmoid(x).repeat(factor, axis=1).repeat(factor, axis=2)[:, :size, :size]
        return mask.reshape(*frames.shape[:-1], 1)


class MaskedEncoder(nn.Module):
    trunk: nn.Module
    masker: Masker
    masker_learning_rate: float

    def __call__(self, frames: jax.Array, convolution: ConvolutionConfig) -> jax.Array:
        mask = self.masker(frames, convolution)
        self.sow("metrics", "mask_mean", mask.mean(dtype=jnp.float32))
        return self.trunk(frames * mask, convolution)

    def make_optimizers(self) -> dict[str, optax.GradientTransformation]:
        """With its own optimizer the masker has no target copy, as in the authors' code."""
        return {"masker": optax.adam(self.masker_learning_rate)}


def make_algorithm(settings: Settings) -> Algorithm:
    algorithm = make_default_algorithm(settings)
    masker = Masker(settings.madi_filters, settings.madi_downsampling)
    encoder = MaskedEncoder(algorithm.encoder, masker, settings.madi_learning_rate)
    return dataclasses.replace(algorithm, encoder=encoder)
