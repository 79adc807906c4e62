"""Orthogonal Flax initializers that compute on the host, because XLA takes far longer to compile a QR decomposition."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def _compute_orthogonal(seed: np.ndarray, rows: int, columns: int) -> np.ndarray:
    normal = np.random.default_rng(np.asarray(seed)).standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(normal)
    q *= np.sign(np.diag(r))  # makes the distribution uniform
    return (q if rows >= columns else q.T).astype(np.float32)


def sample_orthogonal(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A kernel whose [fan in, outputs] matrix has orthonormal rows or columns, whichever are fewer."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    matrix = jax.pure_callback(
        lambda seed: _compute_orthogonal(seed, rows, columns),
        jax.ShapeDtypeStruct((rows, columns), jnp.float32),
        jax.random.key_data(key),
        vmap_method="sequential",
    )
    return matrix.reshape(shape).astype(dtype)


def sample_relu_orthogonal(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`sample_orthogonal` with ReLU's gain."""
    return math.sqrt(2) * sample_orthogonal(key, shape, dtype)


def sample_delta_orthogonal(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A [K, K, inputs, outputs] kernel with only a center tap, so a deep stack starts isometric (Xiao et al., 2018)."""
    center = sample_relu_orthogonal(key, shape[2:], dtype)
    return jnp.zeros(shape, dtype).at[shape[0] // 2, shape[1] // 2].set(center)
