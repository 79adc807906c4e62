"""Times the scan of overlay photographs, and the sampling of a bank."""

import functools
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from benchmarks.cases import Cases
from benchmarks.timing import sample_seconds, time_once
from simgrl_jax import augment
from simgrl_jax.data.photographs import find_photographs


def _write_images(directory: Path, images: list[Image.Image], count: int) -> None:
    """Writes `count` JPEGs. Repeats are hard links, to save disk space."""
    paths = [directory / str(index % 50) / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < len(images):
            images[index].save(path)
        else:
            path.hardlink_to(paths[index % len(images)])


def generate_cases(scratch_directory: Path) -> Cases:
    pixels = np.asarray(augment.procedural_images(jax.random.key(0), 100, 256))  # the size of Places365's
    small_images = [Image.fromarray(image) for image in pixels]
    # Tiled, so that they have the same detail per pixel.
    large_images = [Image.fromarray(np.tile(image, (12, 16, 1))) for image in pixels[:4]]
    for images, count in (
        (small_images, 1000),
        (small_images, 10_000),
        (small_images, 100_000),
        (large_images, 100_000),
    ):
        label = f"{count:,} JPEGs of {images[0].width} x {images[0].height}"
        _write_images(scratch_directory / label, images, count)
        find = functools.partial(find_photographs, str(scratch_directory / label))
        yield "photographs: first scan", label, time_once(find)
        yield "photographs: later scans", label, sample_seconds(find)
        yield "photographs: sample a bank of 8,192", label, time_once(functools.partial(find().draw, 0, 0, 8192, 120))
