"""Finds, verifies and decodes the background clips of the video modes."""

from __future__ import annotations

import csv
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from simgrl_jax.data.catalog import DATA_SETS
from simgrl_jax.data.directories import format_name_list, get_data_directory
from simgrl_jax.data.listing import list_files
from simgrl_jax.errors import Refusal, Stop

if TYPE_CHECKING:  # Every command imports this file, and NumPy would double the time of `--help`.
    import numpy as np

CHECKSUM_FILE = resources.files("simgrl_jax.data") / "clips.tsv"
# The video containers and raw streams that OpenCV's FFmpeg reads. Other files are not probed, because FFmpeg also
# opens still images, text and playlists as videos.
VIDEO_SUFFIXES = (
    *(".264", ".265", ".3g2", ".3gp", ".apng", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".gif", ".h264"),
    *(".h265", ".hevc", ".ivf", ".m1v", ".m2t", ".m2ts", ".m2v", ".m4v", ".mj2", ".mjpeg", ".mjpg", ".mkv", ".mov"),
    *(".mp4", ".mpe", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogm", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob"),
    *(".webm", ".wmv", ".wtv", ".y4m"),
)


def has_benchmark_clips(name: str) -> bool:
    """Whether every clip of `video_easy` or `video_hard` is in the data directory. Contents are not verified."""
    # Before Python 3.14, `Path.is_file` raises under a cache directory without search permission.
    return all(map(os.path.isfile, read_checksums(name)))


def find_benchmark_clips(name: str) -> tuple[Path, ...]:
    """The clips of `video_easy` or `video_hard` in numeric order. Raises `Refusal` if any is invalid."""
    paths = tuple(read_checksums(name))
    if invalid_paths := find_invalid_clips(name):
        missing = [path.name for path in invalid_paths if not path.is_file()]
        corrupt = [path.name for path in invalid_paths if path.is_file()]
        problems = [
            f"{problem}: {format_name_list(names)}."
            for problem, names in [("Missing", missing), ("Corrupt", corrupt)]
            if names
        ]
        raise Refusal(
            f"The mode {name} needs its {len(paths)} clips in {get_data_directory() / name}. {' '.join(problems)} "
            f"{DATA_SETS[name].fetch_hint} The mode video_procedural needs no files."
        )
    return paths


def find_invalid_clips(name: str) -> list[Path]:
    """The clips of `video_easy` or `video_hard` that are missing from the data directory, or corrupt."""
    return [path for path, row in read_checksums(name).items() if not matches_checksum(path, row)]


def find_custom_clips(directory: Path) -> tuple[tuple[Path, ...], list[str]]:
    """The videos at any depth under `directory` in numeric order, and the relative names of all other entries.

    Raises `Refusal` if there is no video, or if one does not decode.
    """
    try:
        signatures = dict(list_files(directory, VIDEO_SUFFIXES, deduplicate_files=False))
    except OSError as error:
        raise Refusal(f"Cannot read videos from {directory}: {error.strerror}.") from None
    names = [name for name, signature in signatures.items() if signature]
    ignored = [name for name, signature in signatures.items() if not signature]
    if not names:
        ignored_message = f" Not recognized as videos: {format_name_list(ignored)}." if ignored else ""
        raise Refusal(
            f"There are no videos in {directory}.{ignored_message} "
            f"Give a directory of {', '.join(VIDEO_SUFFIXES)} files."
        )
    ordered = sorted(names, key=_get_numeric_sort_key)
    if corrupt := [name for name in ordered if next(_decode_frames(directory / name), None) is None]:
        raise Refusal(
            f"These videos in {directory} do not decode: {format_name_list(corrupt)}. Replace or remove them."
        )
    return tuple(directory / name for name in ordered), ignored


def compute_digest(paths: Sequence[Path]) -> str:
    """The SHA-256 of the files, concatenated in order."""
    hasher = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:  # A user's own videos may be larger than memory.
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()


def stream_frames(path: Path, size: int, start: int = 0) -> Iterator[np.ndarray]:
    """Yields the frames of a clip indefinitely from index `start`, as uint8 RGB (size, size, 3).

    It loops over the frames that decode, and ignores the header's frame count. The resizing is the benchmark's:
    bilinear in floating point, without antialiasing, then truncated.
    """
    import cv2

    frame_index = 0
    while True:
        loop_start = frame_index
        for frame in _decode_frames(path):
            if frame_index >= start:
                resized = cv2.resize(frame.astype("float32"), (size, size), interpolation=cv2.INTER_LINEAR)
                yield cv2.cvtColor(resized.astype("uint8"), cv2.COLOR_BGR2RGB)
            frame_index += 1
        if frame_index == loop_start:
            raise Stop(f"The clip {path} does not decode.")


def _decode_frames(path: Path) -> Iterator[np.ndarray]:
    """One pass over a clip, as uint8 BGR (height, width, 3)."""
    import cv2  # Imported lazily, so that resolving a mode does not load OpenCV.

    # Bytes, because OpenCV segfaults on a `str` path that is not valid UTF-8.
    capture = cv2.VideoCapture(os.fsencode(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])  # type: ignore[call-overload]
    while (frame := capture.read()[1]) is not None:
        yield frame


def read_checksums(name: str) -> dict[Path, dict[str, str]]:
    """Maps the path of each clip of `video_easy` or `video_hard`, in numeric order, to its row of `clips.tsv`."""
    rows = csv.DictReader(CHECKSUM_FILE.read_text().splitlines(), delimiter="\t")
    directory = get_data_directory().absolute()
    return {directory / row["file"]: row for row in rows if row["file"].startswith(f"{name}/")}


def matches_checksum(path: Path, row: dict[str, str]) -> bool:
    """Whether `path` is a file with the SHA-256 of `row`, or with its git blob hash if the SHA-256 is unknown."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    if row["sha256"]:
        return hashlib.sha256(content).hexdigest() == row["sha256"]
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == row["git_blob_sha1"]


def _get_numeric_sort_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", name)
    return [int(part) if part.isdecimal() else part for part in parts], name
