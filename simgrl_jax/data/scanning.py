"""Determines which images of a directory are usable, and hashes them. The result depends only on the files.

A thorough scan decodes every image. That would take hours for a large directory, which gets a quick scan of each file's
size and header instead.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import PIL
from PIL import Image

from simgrl_jax.data.directories import get_cache_directory
from simgrl_jax.data.image_files import ImageFormats, decode_image
from simgrl_jax.data.listing import list_files
from simgrl_jax.file_io import write_json

MAX_THOROUGH_FILES, MAX_THOROUGH_BYTES = 10_000, 500_000_000  # A directory within both limits gets a thorough scan.
HEADER_BYTES = 4096
SAMPLE_SIZE = 32  # the number of images that a quick scan decodes
QUICK_SUFFIX = "-quick"  # of a quick scan's digest

THREAD_COUNT = 4  # Each holds one decoded image.
SCAN_VERSION = 2  # Increment this when the same files would give a different result.


class ScanResult(NamedTuple):
    """The unusable images' names and the others' digest. A quick scan adds the mean size of its decoded sample."""

    skipped: list[str]
    digest: str
    mean_bytes: int = 0
    mean_pixels: int = 0


def scan_images(
    directory: Path, formats: ImageFormats, thorough: bool = False
) -> tuple[list[str], list[str], ScanResult]:
    """The names of the images under `directory`, those of all other files, and the images' scan.

    The scan comes from the cache, if no image has changed since.
    """
    names, ignored, size = [], [], 0
    listing_hash = hashlib.sha256(f"{SCAN_VERSION} {PIL.__version__}".encode())
    for name, signature in list_files(directory, formats.suffixes):
        if signature is None:
            ignored.append(name)
            continue
        names.append(name)
        size += int(signature.partition(" ")[0] or 0)
        listing_hash.update(os.fsencode(f"{name}\0{signature}\0"))
    thorough |= len(names) <= MAX_THOROUGH_FILES and size <= MAX_THOROUGH_BYTES

    cache_key = hashlib.sha256(os.fsencode(f"{directory}\0{formats.names}")).hexdigest()
    cache_path = get_cache_directory() / "photographs" / f"{cache_key}{'' if thorough else QUICK_SUFFIX}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Missing, corrupt or stale: rebuild it.
        return names, ignored, ScanResult(*json.loads(cache_path.read_bytes())[listing_hash.hexdigest()])
    quick_scan = None if thorough else _run_quick_scan(directory, names, formats)
    result = quick_scan or _combine_hashes(names, hash_images(directory, names, formats))
    if len(result.skipped) < len(names):  # Otherwise the caller raises `Refusal`, which must not leave files.
        with contextlib.suppress(OSError):  # With a read-only or full cache, the next start repeats the scan.
            write_json(cache_path, {listing_hash.hexdigest(): result})
    return names, ignored, result


def hash_images(directory: Path, names: Sequence[str], formats: ImageFormats) -> Iterator[bytes | None]:
    """Decodes each image, and yields its SHA-256, or None if it is unusable."""

    def hash_image(name: str) -> bytes | None:
        try:
            decode_image(directory / name, min_size=1, formats=formats)
            with (directory / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except Exception:  # Pillow's decoders raise many exception types.
            return None

    return map_in_threads(hash_image, names)


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Maps in order, 1,024 items at a time, because a pending task for each of millions would take gigabytes."""
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        for start in range(0, len(items), 1024):
            yield from executor.map(function, items[start : start + 1024])


def _run_quick_scan(directory: Path, names: list[str], formats: ImageFormats) -> ScanResult | None:
    """Returns None if most of a sample is unusable: only a thorough scan can then tell whether any image is usable."""
    sample = [names[index * len(names) // SAMPLE_SIZE] for index in range(SAMPLE_SIZE)]
    hashes = hash_images(directory, sample, formats)
    paths = [directory / name for name, usable in zip(sample, hashes, strict=True) if usable]
    if len(paths) < SAMPLE_SIZE / 2:
        return None
    skipped, digest, *_ = _combine_hashes(names, (_hash_header(f"{directory}/{name}", formats) for name in names))
    mean_bytes = sum(path.stat().st_size for path in paths) // len(paths)
    return ScanResult(
        skipped, digest + QUICK_SUFFIX, mean_bytes, sum(_count_pixels(path, formats) for path in paths) // len(paths)
    )


def _combine_hashes(names: list[str], hashes: Iterable[bytes | None]) -> ScanResult:
    skipped, digest = [], hashlib.sha256()
    for name, file_hash in zip(names, hashes, strict=True):
        if file_hash is None:
            skipped.append(name)
        else:
            digest.update(file_hash)
    return ScanResult(skipped, digest.hexdigest())


def _hash_header(path: str, formats: ImageFormats) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123  # A `Path` would cost more than the read.
            header, size = file.read(HEADER_BYTES), file.seek(0, os.SEEK_END)
    except OSError:
        return None
    return hashlib.sha256(b"%d " % size + header).digest() if formats.matches_signature(path, header) else None


def _count_pixels(path: Path, formats: ImageFormats) -> int:
    with Image.open(path, formats=formats.names) as image:
        return image.width * image.height
