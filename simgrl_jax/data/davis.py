"""Finds, checks and reads the videos of DAVIS 2017, which are the Distracting Control Suite's backgrounds."""

from __future__ import annotations

import functools
import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from simgrl_jax.data.catalog import DATA_SETS
from simgrl_jax.data.directories import format_name_list
from simgrl_jax.data.listing import list_files
from simgrl_jax.errors import Refusal, Stop

if TYPE_CHECKING:  # Every command imports this module, so NumPy and Pillow are imported lazily.
    import numpy as np

# The training split, in the Distracting Control Suite's order.
VIDEO_NAMES = """
    bear bmx-bumps boat boxing-fisheye breakdance-flare bus car-turn cat-girl classic-car color-run crossing dance-jump
    dancing disc-jockey dog-agility dog-gooses dogs-scale drift-turn drone elephant flamingo hike hockey horsejump-low
    kid-football kite-walk koala lady-running lindy-hop longboard lucia mallard-fly mallard-water miami-surf
    motocross-bumps motorbike night-race paragliding planes-water rallye rhino rollerblade schoolgirls scooter-board
    scooter-gray sheep skate-park snowboard soccerball stroller stunt surf swing tennis tractor-sand train tuk-tuk
    upside-down varanus-cage walking
""".split()  # noqa: SIM905 (a list would take 60 lines)


def find_videos(count: int, mode: str) -> tuple[tuple[Path, ...], str]:
    """The directories of the first `count` videos, and a SHA-256 of their frames.

    Raises `Refusal`, naming `mode`, if a frame is missing or does not decode.
    """
    root = DATA_SETS["davis"].install_directory
    directories = tuple(root / name for name in VIDEO_NAMES[:count])
    videos = {directory: list_frames(directory) if directory.is_dir() else {} for directory in directories}
    signatures = {path: signature for frames in videos.values() for path, signature in frames.items()}
    problems = {
        "Missing": [
            name for directory, frames in videos.items() for name in _find_missing_frames(directory, list(frames))
        ]
    }
    if not problems["Missing"]:
        with ThreadPoolExecutor() as executor:
            digests = list(executor.map(_hash_valid_frame, signatures, signatures.values()))
        problems["Corrupt"] = [
            str(path.relative_to(root)) for path, digest in zip(signatures, digests, strict=True) if not digest
        ]
    for problem, names in problems.items():
        if names:
            raise Refusal(
                f"The mode {mode} needs {count} videos of DAVIS 2017 in {root}. {problem}: "
                f"{format_name_list(names)}. Get them with: python -m experiments.data fetch davis"
            )
    return directories, hashlib.sha256(b"".join(digests)).hexdigest()


def list_frames(directory: Path) -> dict[Path, str]:
    """A video's frames in numeric order, each with its signature from `list_files`."""
    from simgrl_jax.data.image_files import BASIC_FORMATS

    signatures = {
        directory / name: signature
        for name, signature in list_files(directory, BASIC_FORMATS.suffixes)
        if signature is not None
    }
    return {path: signatures[path] for path in sorted(signatures, key=lambda path: (len(path.stem), path.stem))}


def read_frame(path: Path, size: int) -> np.ndarray:
    """A frame resized to uint8 RGB (size, size, 3), with bicubic interpolation."""
    import numpy as np
    from PIL import Image

    from simgrl_jax.data.image_files import decode_image

    try:
        return np.asarray(decode_image(path, size).resize((size, size), Image.Resampling.BICUBIC))
    except OSError as error:
        raise Stop(f"The frame {path} does not decode: {error}") from None


def _find_missing_frames(directory: Path, frames: list[Path]) -> list[str]:
    """The video's name if it has no frame, else the first frame of each gap in the numbers."""
    if not frames:
        return [directory.name]
    numbers = sorted({int(path.stem) for path in frames if path.stem.isdecimal()})
    return [
        f"{directory.name}/{number + 1:05}.jpg"
        for number, next_number in itertools.pairwise(numbers)
        if next_number > number + 1
    ]


@functools.lru_cache(maxsize=8192)  # The modes share their videos.
def _hash_valid_frame(path: Path, signature: str) -> bytes:
    """The file's SHA-256, or b"" if it does not decode. `signature` is only part of the cache key."""
    from simgrl_jax.data.image_files import decode_image

    try:
        decode_image(path, 1)
    except Exception:  # Pillow's decoders raise many exception types.
        return b""
    return hashlib.sha256(path.read_bytes()).digest()
