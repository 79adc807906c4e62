"""The overlay images on the device. They depend only on the seed and the update count, never on timing."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from simgrl_jax import augment
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.agents.policy_model import get_stored_frame_shape
from simgrl_jax.config.settings import Settings
from simgrl_jax.data.catalog import DATA_SETS, OVERLAY_SETS
from simgrl_jax.data.directories import format_name_list
from simgrl_jax.data.image_files import BASIC_FORMATS
from simgrl_jax.data.photographs import Photographs, find_photographs
from simgrl_jax.distributed.hosts import SINGLE_HOST, Hosts
from simgrl_jax.training.randomness import Stream, make_stream_key


@dataclasses.dataclass(frozen=True)
class OverlaySource:
    """The source of a run's overlay images. `size` is None if its algorithm uses none."""

    name: str
    size: int | None = None
    photographs: Photographs | None = None

    @property
    def is_miscounted(self) -> bool:
        """Whether it has a data set's name, but not that data set's image count."""
        photographs = self.photographs
        return bool(photographs and self.name in DATA_SETS and photographs.count != DATA_SETS[self.name].count)

    def collect_warnings(self, bank_size: int) -> list[str]:
        if (photographs := self.photographs) is None:
            return []
        warnings = []
        if skipped := photographs.skipped:
            warnings.append(f"Skipped {len(skipped)} unusable images, first: {format_name_list(skipped)}.")
        if ignored := photographs.ignored:
            reason = (
                "not in a format that this run began with" if photographs.formats == BASIC_FORMATS else "not images"
            )
            warnings.append(f"Ignored {len(ignored)} files that are {reason}: {format_name_list(ignored)}.")
        if self.is_miscounted:
            expected = DATA_SETS[self.name].count
            warnings.append(
                f"{self.name} has {expected:,} images, but {photographs.directory} holds {photographs.count:,}."
            )
        if (limit := photographs.most_per_bank) and limit < min(bank_size, photographs.count):
            warnings.append(f"These photographs are large, so each bank is cropped from {limit:,} of them.")
        return warnings

    def warn_about_invalid_images(self, warn: Callable[[str], None]) -> None:
        if names := sorted(self.photographs.corrupt_names if self.photographs else ()):
            warn(f"Skipped {len(names)} images that failed to decode when sampled, first: {format_name_list(names)}.")


def get_overlay_image_size(settings: Settings, algorithm: Algorithm) -> int | None:
    if not algorithm.strong:
        return None
    input_size = get_stored_frame_shape(settings, algorithm)[0] - algorithm.weak.margin
    return algorithm.strong.image_size(settings.frames, input_size)


def describe_overlay_source(settings: Settings, algorithm: Algorithm) -> OverlaySource:
    """The source without its photographs, which are slow to scan."""
    if (size := get_overlay_image_size(settings, algorithm)) is None:
        return OverlaySource("no_overlay")
    if settings.overlay in ("procedural", *OVERLAY_SETS):
        return OverlaySource(settings.overlay, size)
    return OverlaySource(f"folder_{Path(settings.overlay).absolute().name}", size)


def find_overlay_source(settings: Settings, algorithm: Algorithm) -> OverlaySource:
    source = describe_overlay_source(settings, algorithm)
    if source.size is None or settings.overlay == "procedural":
        return source
    return dataclasses.replace(source, photographs=find_photographs(settings.overlay))


class OverlayBank:
    def __init__(
        self, source: OverlaySource, settings: Settings, sharding: jax.sharding.Sharding, hosts: Hosts = SINGLE_HOST
    ) -> None:
        self._source, self._settings, self._sharding, self._hosts = source, settings, sharding, hosts
        self._index = -1
        self._images: jax.Array | None = None
        self._loader = ThreadPoolExecutor(1)
        self._prefetched: dict[int, Future[np.ndarray]] = {}

    def get_images(self, update_count: int) -> jax.Array | None:
        """The [overlay_bank, size, size, 3] uint8 images in use after `update_count` updates."""
        index = update_count // self._settings.overlay_refresh
        if (size := self._source.size) is not None and index != self._index:
            self._images = None  # so that the device need not hold two banks
            images = self._hosts.run_on_all_hosts(lambda: self._make_bank(index, size))
            self._index, self._images = index, jax.device_put(images, self._sharding)
        return self._images

    def _make_bank(self, index: int, size: int) -> jax.Array | np.ndarray:
        seed, count, photographs = self._settings.seed, self._settings.overlay_bank, self._source.photographs
        if photographs is None:
            key = jax.random.fold_in(make_stream_key(seed, Stream.OVERLAYS), index)
            return augment.procedural_images(key, count, size)
        future = self._prefetched.get(index)
        images = future.result() if future else photographs.draw(seed, index, count, size)
        self._prefetched = {index + 1: self._loader.submit(photographs.draw, seed, index + 1, count, size)}
        return images
