"""Photographs for the overlay: Places365, or any directory of images."""

import contextlib
import dataclasses
import errno
import math
import re
from pathlib import Path

import numpy as np
from PIL import Image

from simgrl_jax.data.catalog import DATA_COMMAND, DATA_SETS, OVERLAY_SETS
from simgrl_jax.data.directories import format_name_list, get_data_directory, has_content
from simgrl_jax.data.image_files import BASIC_FORMATS, MAX_PIXELS, ImageFormats, decode_image, load_all_formats
from simgrl_jax.data.scanning import QUICK_SUFFIX, map_in_threads, scan_images
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.file_io import expand_path

MIN_CROP_AREA = 0.08  # of a crop, as a fraction of its photograph
MAX_CROP_ASPECT = 4 / 3
CROP_ATTEMPTS = 10

# Limits on what one bank reads from a large directory. Without them, a bank of camera photographs takes minutes.
MAX_BANK_BYTES, MAX_BANK_PIXELS = 1_000_000_000, 4_000_000_000
MAX_DECODE_ATTEMPTS = 100  # the number of images tried for one bank entry


@dataclasses.dataclass(frozen=True)
class Photographs:
    """The images under a directory.

    Attributes:
        directory: The root of the images.
        names: The usable images, relative to `directory`, in depth-first order. A quick scan may miss corruption.
        skipped: The images that the scan found corrupt, empty, oversized or unreadable.
        digest: SHA-256 over the usable images' contents, in order. Moving them keeps it. That of a quick scan
            covers each file's size and header, and ends in "-quick".
        ignored: The other entries: files without an image suffix, dangling links and links to an ancestor.
        formats: The formats that the scan accepted.
        most_per_bank: The maximum number of images that one bank is cropped from, or None.
        corrupt_names: The members of `names` that `draw` has failed to decode so far. It is used only for warnings.
    """

    directory: Path
    names: tuple[str, ...] = dataclasses.field(repr=False)
    skipped: tuple[str, ...]
    digest: str
    ignored: tuple[str, ...] = dataclasses.field(repr=False)
    formats: ImageFormats = dataclasses.field(repr=False)
    most_per_bank: int | None = None
    corrupt_names: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    @property
    def count(self) -> int:
        """The number of usable images."""
        return len(self.names)

    @property
    def is_quick_scan(self) -> bool:
        """Whether the directory was too large for the scan to decode every image."""
        return self.digest.endswith(QUICK_SUFFIX)

    def rescan_for_digest(self, digest: str) -> "Photographs":
        """These images, scanned as they were for a run that recorded `digest`, so that its banks stay the same.

        That scan may have been thorough, or limited to `BASIC_FORMATS`. Returns `self` if none gives `digest`.
        """
        if digest == self.digest or not re.fullmatch(f"[0-9a-f]{{64}}({QUICK_SUFFIX})?", digest):
            return self
        thorough = not digest.endswith(QUICK_SUFFIX)
        if thorough and self.is_quick_scan:
            print("This run began with a scan of every image, which is repeated unless it is cached.", flush=True)
        for formats in (self.formats, BASIC_FORMATS):
            with contextlib.suppress(Refusal):  # No image has one of `formats`.
                if (rescanned := _scan_photographs(self.directory, formats, thorough)).digest == digest:
                    return rescanned
        return self

    def draw(self, seed: int, index: int, count: int, size: int) -> np.ndarray:
        """Returns a run's `index`-th bank of randomly cropped and flipped images, as uint8 (count, size, size, 3).

        The result depends on the arguments and the images alone. Raises `Stop` if an image can no longer be read.
        """
        if min(seed, index) < 0 or min(count, size) < 1:
            raise ValueError(f"Need seed, index >= 0 and count, size >= 1, but {seed=}, {index=}, {count=}, {size=}.")
        rng, stride_count = np.random.default_rng([seed, index]), min(count, self.most_per_bank or count)
        # Systematic sampling represents each subdirectory proportionally, and repeats no image before all are used.
        offset = rng.integers(self.count)
        sampled_indices = (np.arange(count) * stride_count // count * self.count + offset) // stride_count
        image_indices, first_positions = np.unique(sampled_indices, return_index=True)
        slots = np.split(rng.permutation(count), first_positions[1:])
        bank = np.empty((count, size, size, 3), np.uint8)

        def write_crops(job: tuple[int, np.ndarray, np.random.Generator]) -> None:
            image_index, image_slots, image_rng = job
            image = self._load_image(image_index, image_rng, min_size=size * math.sqrt(MAX_CROP_ASPECT / MIN_CROP_AREA))
            for slot in image_slots:
                bank[slot] = _sample_resized_crop(image_rng, image, size)

        list(map_in_threads(write_crops, list(zip(image_indices.tolist(), slots, rng.spawn(len(slots)), strict=True))))
        return bank

    def _load_image(self, image_index: int, rng: np.random.Generator, min_size: float) -> Image.Image:
        """Decodes image `image_index`. If a quick scan missed that it is corrupt, falls back to a random image."""
        for _ in range(MAX_DECODE_ATTEMPTS):
            path = self.directory / self.names[image_index]
            try:
                image = decode_image(path, min_size, self.formats)
            except Exception as error:  # Pillow's decoders raise many exception types.
                if not (self.is_quick_scan and _is_content_error(error)):
                    raise Stop(f"Cannot read the overlay image {path}, which passed the scan: {error}") from error
                self.corrupt_names.add(self.names[image_index])
                image_index = int(rng.integers(self.count))
            else:
                # Downscaling once makes each crop cheaper. A thorough scan's banks must match those of stored runs.
                return image.reduce(max(1, int(min(image.size) / min_size))) if self.is_quick_scan else image
        raise Stop(
            f"{MAX_DECODE_ATTEMPTS} consecutive overlay images do not decode. "
            f"`{DATA_COMMAND} verify {self.directory}` lists them."
        )


def find_photographs(source: str, thorough: bool = False) -> Photographs:
    """Finds and scans the images of `source`, which is "places365", "places365_val" or a directory.

    The first call decodes every image of a small directory, or of any with `thorough`. For a large one it reads each
    file's header. Later calls only list the files, unless one has changed. Raises `Refusal` if no image is usable.
    """
    directory, hint = _resolve_source(source)
    return _scan_photographs(directory, load_all_formats(), thorough, hint)


def _scan_photographs(directory: Path, formats: ImageFormats, thorough: bool, hint: str = "") -> Photographs:
    try:
        names, ignored, result = scan_images(directory, formats, thorough)
    except OSError as error:
        if error.filename != str(directory):
            raise
        raise Refusal(f"Cannot read overlay images from {directory}: {error.strerror}. {hint}") from error
    if not names:
        ignored_message = f" Not recognized as images: {format_name_list(ignored)}." if ignored else ""
        raise Refusal(f"There are no images under {directory}.{ignored_message} {hint}")
    skipped = set(result.skipped)
    if len(skipped) == len(names):
        raise Refusal(
            f"None of the {len(skipped)} images under {directory} is usable: each is corrupt, empty, unreadable or "
            f"over {MAX_PIXELS:,} pixels (first: {format_name_list(result.skipped, 3)}). {hint}"
        )
    max_images = (
        max(1, min(MAX_BANK_BYTES // result.mean_bytes, MAX_BANK_PIXELS // result.mean_pixels))
        if result.mean_bytes
        else None
    )
    usable = tuple(name for name in names if name not in skipped)
    return Photographs(directory, usable, tuple(result.skipped), result.digest, tuple(ignored), formats, max_images)


def locate_photographs(source: str) -> Path:
    """The directory of `source`, without scanning it. Raises `Refusal` if it is missing or empty."""
    directory, hint = _resolve_source(source)
    if not has_content(directory):
        raise Refusal(f"The overlay directory {directory} is missing or empty. {hint}")
    return directory


def _resolve_source(source: str) -> tuple[Path, str]:
    """The directory that `source` names, and the hint to show if it has no images."""
    name, hint = source.strip().lower(), "Give procedural, places365, places365_val or a directory as --overlay."
    if not name:
        raise Refusal(f"The overlay source is empty. {hint}")
    if name not in OVERLAY_SETS:
        return expand_path(source).resolve(), hint
    hint = f"To get Places365: {DATA_SETS[name].fetch_hint}"
    directory = DATA_SETS[name].find_directory()
    if name == "places365":
        validation = DATA_SETS["places365_val"]
        if not directory and any(has_content(get_data_directory() / layout) for layout in validation.layouts[1:]):
            raise Refusal(
                f"{get_data_directory() / name} holds only validation images. Use --overlay places365_val. {hint}"
            )
        hint += f" Its validation set, places365_val, takes {validation.download_size}."
    return (directory or get_data_directory() / name).resolve(), f"{hint} The procedural overlay needs no data."


def _is_content_error(error: Exception) -> bool:
    """Whether the file's contents caused `error`. A transient system error must not affect which images a bank has."""
    # An invalid offset in a header makes Pillow seek to a negative position.
    return not isinstance(error, MemoryError) and getattr(error, "errno", None) in (None, errno.EINVAL)


def _sample_resized_crop(rng: np.random.Generator, image: Image.Image, size: int) -> np.ndarray:
    """Resizes a window of random area, aspect and position to (size, size, 3), and flips it with probability 0.5."""
    for _ in range(CROP_ATTEMPTS):
        area = image.width * image.height * rng.uniform(MIN_CROP_AREA, 1)
        aspect = MAX_CROP_ASPECT ** rng.uniform(-1, 1)
        width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if width <= image.width and height <= image.height:
            break
    else:  # For an elongated image, use the largest window of that aspect ratio.
        scale = min(image.width / width, image.height / height)
        width, height = min(width * scale, image.width), min(height * scale, image.height)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    window = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box, reducing_gap=3))
    return window[:, ::-1] if rng.random() < 0.5 else window
