"""The backgrounds of `video_procedural`: a camera pans, zooms and rolls over textured parallax layers.

They test policies that trained on procedural overlays, so they share no code with that generator. Outlines are fractal,
never geometric, and colors come from a palette of materials.
"""

import itertools
from collections.abc import Iterator

import cv2
import numpy as np

_LAYER_SIZE = 192  # In pixels. The camera sees about half of a layer, which is mirrored beyond its border.
_SEED = 7919
_SKY_COLORS = np.array(
    [(120, 165, 220), (185, 205, 230), (225, 225, 222), (238, 200, 160), (150, 155, 165), (70, 80, 110)]
)
_MATERIAL_COLORS = np.array(
    [
        (62, 92, 48),  # leaves
        (122, 142, 72),  # grass
        (196, 170, 110),  # straw
        (214, 196, 164),  # sand
        (112, 80, 54),  # soil
        (168, 118, 72),  # timber
        (156, 84, 62),  # clay
        (132, 128, 122),  # granite
        (72, 76, 84),  # slate
        (226, 222, 212),  # chalk
        (70, 112, 138),  # water
        (42, 36, 32),  # peat
    ]
)


def stream_frames(clip: int, size: int, start: int = 0) -> Iterator[np.ndarray]:
    """Yields the frames of clip number `clip` indefinitely from index `start`, as uint8 RGB (size, size, 3)."""
    rng = np.random.RandomState((_SEED, clip))  # NumPy never changes this generator's stream.
    sky = _make_sky_layer(rng)
    layers = [_make_terrain_layer(rng, horizon) for horizon in np.sort(rng.uniform(0.15, 0.75, 3))]
    # Horizontal pan, vertical pan, zoom and roll each oscillate at their own frequency, in radians per frame.
    amplitude = rng.uniform(0.5, 1, 4) * (0.6 * _LAYER_SIZE, 0.12 * _LAYER_SIZE, 0.35, 0.15)
    frequency, phase = rng.uniform(0.008, 0.03, 4), rng.uniform(0, 2 * np.pi, 4)
    for frame_index in itertools.count(start):
        pose = amplitude * np.sin(frequency * frame_index + phase)
        frame = _project_layer(sky, pose, 0.25, size)
        for parallax, layer in zip((0.5, 0.75, 1.0), layers, strict=True):
            view = _project_layer(layer, pose, parallax, size)
            alpha = view[..., 3].astype(np.float32) / 255
            frame = cv2.blendLinear(view, frame, alpha, 1 - alpha)
        yield cv2.cvtColor(frame, cv2.COLOR_RGBA2RGB)


def _project_layer(layer: np.ndarray, pose: np.ndarray, parallax: float, size: int) -> np.ndarray:
    """Projects an RGBA `layer` to (size, size, 4). `parallax` scales its pan and zoom."""
    pan_x, pan_y, zoom, roll = pose
    scale = 0.55 * _LAYER_SIZE / size * np.exp(parallax * zoom)
    linear_map = scale * np.array([(np.cos(roll), -np.sin(roll)), (np.sin(roll), np.cos(roll))])
    translation = _LAYER_SIZE / 2 + parallax * np.array([pan_x, pan_y]) - linear_map.sum(axis=1) * (size - 1) / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        layer, np.column_stack([linear_map, translation]), (size, size), None, flags, cv2.BORDER_REFLECT
    )


def _make_sky_layer(rng: np.random.RandomState) -> np.ndarray:
    clouds = np.clip(0.5 * _sample_noise(rng, 1.6) + rng.uniform(-0.2, 0.5), 0, 1)[..., None]
    color = _SKY_COLORS[rng.randint(len(_SKY_COLORS))]
    return _to_rgba(color + clouds * (240 - color), np.ones((_LAYER_SIZE, _LAYER_SIZE)))


def _make_terrain_layer(rng: np.random.RandomState, horizon: float) -> np.ndarray:
    """An RGBA layer of two blended materials below a fractal outline around `horizon`."""
    depth = np.linspace(0, 1, _LAYER_SIZE)[:, None] - horizon + rng.uniform(0.03, 0.25) * _sample_noise(rng, 1.9)
    base_color, pattern_color = _MATERIAL_COLORS[rng.randint(len(_MATERIAL_COLORS), size=2)] + rng.normal(0, 8, (2, 3))
    pattern = (_make_patch_pattern, _make_stripe_pattern, _make_voronoi_pattern)[rng.randint(3)](rng)
    brightness = 1 + 0.15 * _sample_noise(rng, 1.8) + rng.uniform(0.02, 0.12) * _sample_noise(rng, 0.6)
    return _to_rgba(
        (base_color + pattern[..., None] * (pattern_color - base_color)) * brightness[..., None], depth * _LAYER_SIZE
    )


def _make_patch_pattern(rng: np.random.RandomState) -> np.ndarray:
    return np.clip(0.5 + 2 * _sample_noise(rng, rng.uniform(1, 1.8)), 0, 1)


def _make_stripe_pattern(rng: np.random.RandomState) -> np.ndarray:
    rows, columns = np.ogrid[:_LAYER_SIZE, :_LAYER_SIZE]
    row_frequency, column_frequency = rng.normal(0, 0.25, 2)
    phase = row_frequency * rows + column_frequency * columns + rng.uniform(0.5, 3) * _sample_noise(rng, 2)
    return np.clip(0.5 + np.sin(phase), 0, 1)


def _make_voronoi_pattern(rng: np.random.RandomState) -> np.ndarray:
    """Voronoi cells, each with a random value in [0, 1)."""
    is_not_site = rng.random_sample((_LAYER_SIZE, _LAYER_SIZE)) > rng.uniform(0.001, 0.01)
    _, cells = cv2.distanceTransformWithLabels(is_not_site.astype(np.uint8), cv2.DIST_L2, 5)
    return rng.random_sample(int(cells.max()) + 1)[cells.astype(int)]


def _sample_noise(rng: np.random.RandomState, slope: float) -> np.ndarray:
    """Noise of unit variance whose amplitude falls as frequency ** -slope."""
    frequency: np.ndarray = np.sqrt(np.fft.fftfreq(_LAYER_SIZE)[:, None] ** 2 + np.fft.rfftfreq(_LAYER_SIZE) ** 2)
    frequency[0, 0] = np.inf
    phase = rng.random_sample(frequency.shape)
    noise = np.fft.irfft2(frequency**-slope * np.exp(2j * np.pi * phase))
    return noise / noise.std()


def _to_rgba(color: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return np.dstack([color, 255 * alpha]).clip(0, 255).astype(np.uint8)
