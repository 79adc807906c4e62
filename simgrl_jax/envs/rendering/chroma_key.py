"""The benchmark's chroma key, which composites a clip behind a scene rendered on green."""

import numpy as np

GREEN = (51, 204, 51)
BENCHMARK_FRAME_SIZE = 84


def get_composite_size(frame_size: int) -> int:
    """The size in pixels at which the chroma key is applied to frames of `frame_size`.

    Below the benchmark's size, multisampling blends thin objects with the green screen, and the key removes them.
    """
    return max(frame_size, BENCHMARK_FRAME_SIZE)


def replace_green(frame: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Takes `background` where `frame` has hue in [100°, 185°], saturation >= 80/255 and value >= 70/255.

    Both are uint8 RGB (H, W, 3). The test is in integers, so that colors on a bound do not depend on rounding.
    """
    red, green, blue = np.moveaxis(frame, -1, 0).astype(np.int32, order="C")
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    from_100_degrees = (green == value) & (3 * (red - blue) <= chroma)
    to_185_degrees = (blue == value) & (12 * (blue - green) <= chroma)
    keyed = (value >= 70) & (255 * chroma >= 80 * value) & (from_100_degrees | to_185_degrees)
    return np.where(keyed[..., None], background, frame)
