"""Procedural overlay images, which require no data set.

Occluding shapes with power-law sizes have the edge statistics and the power spectrum of natural images (the dead leaves
model; Lee, Mumford and Huang, 2001). Saturation must match natural images too: agents trained on saturated shapes
generalize poorly. Lengths are fractions of `max(height, width)`, so the scene is independent of the resolution.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

from simgrl_jax.augment.pixels import from_float, scale_to_float
from simgrl_jax.augment.validation import Size, check_static_integer, parse_size

MIN_SHAPE_COUNT, MAX_SHAPE_COUNT = 4, 150
MIN_RADIUS, MAX_RADIUS = 0.025, 0.7
NOISE_FREQUENCY_COUNT = 32  # Cosine basis functions per axis.
CHUNK_PIXEL_COUNT = 2**18  # Pixels rendered per chunk, which bounds the temporary memory.

# Rows: luminance, red-blue and green-magenta, in order of decreasing variance in natural images.
COLOR_AXES = np.array([[1.0, 1.0, 1.0], [1.0, 0.1, -1.1], [-0.6, 1.0, -0.4]], np.float32)
RGB_BIT_OFFSETS = np.array([0, 8, 16], np.int32)[:, None, None]


def procedural_images(key: chex.PRNGKey, count: int, size: Size) -> jax.Array:
    """Renders `count` images with natural-image statistics, as uint8 `(count, height, width, 3)`.

    `size` is `(height, width)`, or one integer for both. Both `count` and `size` are static under `jit`.
    """
    return _render_images(key, check_static_integer("count", count, 1), *parse_size(size))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _render_images(key: chex.PRNGKey, count: int, height: int, width: int) -> jax.Array:
    chunk_size = min(count, max(1, CHUNK_PIXEL_COUNT // (height * width)))

    def render_chunk(chunk_index: jax.Array, images: jax.Array) -> jax.Array:
        # The last chunk overlaps the previous one, because a smaller chunk would be compiled separately.
        start = jnp.minimum(chunk_index * chunk_size, count - chunk_size)
        indices = start + jnp.arange(chunk_size)
        chunk = jax.vmap(lambda index: _render_image(jax.random.fold_in(key, index), height, width))(indices)
        return jax.lax.dynamic_update_slice_in_dim(images, chunk, start, axis=0)

    return jax.lax.fori_loop(0, -(-count // chunk_size), render_chunk, jnp.zeros((count, height, width, 3), jnp.uint8))


def _render_image(key: chex.PRNGKey, height: int, width: int) -> jax.Array:
    """Renders one uint8 (height, width, 3) image."""
    # A single sampling call, as each call adds compile time. `minval` excludes 0, whose normal quantile is -inf.
    split_indices = np.cumsum([5, 3 * (MAX_SHAPE_COUNT + 2), 6 * MAX_SHAPE_COUNT, 3 * NOISE_FREQUENCY_COUNT**2])
    uniforms = jax.random.uniform(key, (split_indices[-1],), jnp.float32, minval=1e-6)
    scalars, color_uniforms, shape_uniforms, noise_uniforms = jnp.split(uniforms, split_indices[:-1])
    density, contrast, saturation, blur, noise_level = scalars

    chroma_scale = _interpolate_geometrically(saturation, 0.5, 3)
    color_std = _interpolate_linearly(contrast, 0.12, 0.4) * jnp.array([1, 0.25 * chroma_scale, 0.09 * chroma_scale])
    colors = _compute_colors(color_uniforms.reshape(-1, 3), color_std)
    shape_count = _interpolate_linearly(density, MIN_SHAPE_COUNT, MAX_SHAPE_COUNT)
    shapes = _rasterize_shapes(shape_uniforms.reshape(6, -1), colors, shape_count, height, width)
    noise_std = color_std * _interpolate_linearly(noise_level, 0.15, 0.55)
    noise = _synthesize_noise(noise_uniforms.reshape(3, NOISE_FREQUENCY_COUNT, -1), noise_std, height, width)
    image = _blur_image(shapes, _interpolate_linearly(blur, 0.08, 0.25)) + noise
    return jnp.moveaxis(from_float(image, jnp.uint8), 0, -1)


def _compute_colors(uniforms: jax.Array, color_std: jax.Array) -> jax.Array:
    """Maps (n + 1, 3) `uniforms` to n RGB colors around one base color, with `color_std` along `COLOR_AXES`."""
    normal = 2**0.5 * jax.lax.erf_inv(2 * uniforms - 1)
    luminance = _interpolate_linearly(uniforms[0, 0], 40 / 255, 215 / 255)
    base_color = jnp.array([luminance, 0.05 + 0.09 * normal[0, 1], 0.035 * normal[0, 2]])
    return (base_color + color_std * normal[1:]) @ COLOR_AXES


def _rasterize_shapes(uniforms: jax.Array, colors: jax.Array, count: jax.Array, height: int, width: int) -> jax.Array:
    """Rasterizes `count` ellipses, rectangles and lines over a solid background.

    Args:
        uniforms: (6, MAX_SHAPE_COUNT) samples of U(0, 1).
        colors: (1 + MAX_SHAPE_COUNT, 3) RGB; index 0 is the background.

    Returns:
        (3, height + 2, width + 2) in 0..1. `_blur_image` removes the one-pixel border.
    """
    kind, row, column, scale, aspect, orientation = uniforms
    is_ellipse, is_line = kind < 0.45, kind > 0.85
    # The radius has density r ** -1.5. Large shapes are rasterized first, so they do not occlude small ones.
    quantile = (jnp.arange(MAX_SHAPE_COUNT) + scale) / count
    radius = _interpolate_linearly(quantile, MAX_RADIUS**-0.5, MIN_RADIUS**-0.5) ** -2
    half_length = jnp.where(is_line, 3 * radius, radius)
    half_width = jnp.where(
        is_line, _interpolate_geometrically(aspect, 0.004, 0.015), radius * _interpolate_linearly(aspect, 0.3, 1)
    )
    # Edges in natural images are more often vertical or horizontal than oblique.
    angle = jnp.pi * orientation - jnp.sin(4 * jnp.pi * orientation) / 4
    cos, sin = jnp.cos(angle), jnp.sin(angle)

    long_edge = max(height, width)
    y, x = (np.indices((height + 2, width + 2), np.float32).reshape(2, -1) - 0.5) / long_edge
    center_y = jnp.where(quantile < 1, row * height / long_edge, 100)  # Unused shapes are out of bounds.
    center_x = column * width / long_edge
    # Packing a color into one integer makes each shape a single select over the pixels.
    packed_colors = (from_float(colors, jnp.uint8).astype(jnp.int32) << RGB_BIT_OFFSETS.ravel()).sum(
        axis=-1, dtype=jnp.int32
    )

    def rasterize_shape(canvas: jax.Array, shape: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        y0, x0, uy, ux, vy, vx, ellipse_weight, color = shape
        u2, v2 = ((y - y0) * uy + (x - x0) * ux) ** 2, ((y - y0) * vy + (x - x0) * vx) ** 2
        return jnp.where((u2 + ellipse_weight * v2 < 1) & (v2 < 1), color, canvas), None

    axes = (sin / half_length, cos / half_length, cos / half_width, -sin / half_width)
    shape_parameters = (center_y, center_x, *axes, is_ellipse.astype(jnp.float32), packed_colors[1:])
    canvas, _ = jax.lax.scan(rasterize_shape, jnp.full(y.shape, packed_colors[0]), shape_parameters, unroll=2)
    return scale_to_float((canvas.reshape(height + 2, width + 2) >> RGB_BIT_OFFSETS).astype(jnp.uint8))


def _synthesize_noise(uniforms: jax.Array, color_std: jax.Array, height: int, width: int) -> jax.Array:
    """Maps (3, f, f) `uniforms` to (3, height, width) RGB noise with power proportional to frequency ** -2.5."""
    frequency = np.arange(NOISE_FREQUENCY_COUNT, dtype=np.float32)
    amplitude = np.maximum(np.hypot(frequency[:, None], frequency), 1) ** -1.25
    amplitude[0, 0] = 0
    amplitude *= np.sqrt(12 * 4 / np.sum(amplitude**2))  # U(0, 1) has variance 1/12, and each cosine 1/2.
    phase = np.pi * frequency / max(height, width)
    row_basis, column_basis = (
        np.cos((np.arange(length, dtype=np.float32)[:, None] + 0.5) * phase) for length in (height, width)
    )
    weights = jnp.einsum("aij,ac->cij", (uniforms - 0.5) * amplitude, color_std[:, None] * COLOR_AXES)
    return jnp.einsum("cij,yi,xj->cyx", weights, row_basis, column_basis)


def _blur_image(image: jax.Array, weight: jax.Array) -> jax.Array:
    """Filters (3, height, width) with the separable kernel `[weight, 1 - 2 * weight, weight]`, without padding."""
    image = (1 - 2 * weight) * image[:, 1:-1] + weight * (image[:, :-2] + image[:, 2:])
    return (1 - 2 * weight) * image[:, :, 1:-1] + weight * (image[:, :, :-2] + image[:, :, 2:])


def _interpolate_linearly(uniform: jax.Array, start: float, end: float) -> jax.Array:
    return start + uniform * (end - start)


def _interpolate_geometrically(uniform: jax.Array, start: float, end: float) -> jax.Array:
    return start * (end / start) ** uniform
