"""Extracts one directory of an archive, and records each file's checksum so that later corruption is detected."""

import contextlib
import hashlib
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

import pooch

from simgrl_jax.data.progress import show_progress
from simgrl_jax.data.staging import stage_path
from simgrl_jax.errors import Stop

MANIFEST_NAME = ".sha256"  # In the format of `sha256sum`.

# A file's name, and a function that reads it. The function is None for a link or a device.
ArchiveEntry = tuple[str, Callable[[], bytes] | None]


def extract_archive(archive: Path, suffix: str, member: str, directory: Path) -> None:
    """Atomically creates `directory` from the archive's directory `member`. `suffix` is ".tar" or ".zip".

    Raises `Stop` for an entry whose path could escape `directory`. pooch's extractors are not used, because they hold
    every entry in memory.
    """
    with (
        stage_path(directory) as staged_directory,
        archive.open("rb") as file,
        show_progress(f"Extracting {archive.name}", archive.stat().st_size) as on_progress,
    ):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(staged_directory)
        staged_directory.mkdir()
        with (staged_directory / MANIFEST_NAME).open("w", encoding="utf-8") as manifest:
            for name, read_content in {".tar": _iterate_tar_entries, ".zip": _iterate_zip_entries}[suffix](file):
                windows_path = PureWindowsPath(name)  # parses both separators, and drive letters
                if read_content is None or windows_path.anchor or ".." in windows_path.parts:
                    raise Stop(f"{archive} was rejected: its entry {name!r} could escape {directory}.")
                if (relative_path := PurePosixPath(name)).is_relative_to(member):
                    relative_path, content = relative_path.relative_to(member), read_content()
                    (staged_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                    (staged_directory / relative_path).write_bytes(content)
                    manifest.write(f"{hashlib.sha256(content).hexdigest()}  {relative_path}\n")
                on_progress(file.tell())


def compare_with_manifest(directory: Path) -> Iterator[tuple[str, bool]]:
    """Yields the name of each file extracted into `directory`, and whether it still matches its checksum."""
    with (directory / MANIFEST_NAME).open(encoding="utf-8", errors="replace") as manifest:
        for line in manifest:
            sha256, _, name = line.rstrip("\n").partition("  ")
            yield name, (directory / name).is_file() and pooch.file_hash(directory / name) == sha256


def _iterate_tar_entries(file: BinaryIO) -> Iterator[ArchiveEntry]:
    with tarfile.open(fileobj=file) as tar:
        while entry := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # Places365 has 1.8 million members.
            if not entry.isdir():
                content = tar.extractfile(entry) if entry.isfile() else None
                yield entry.name, content.read if content else None


def _iterate_zip_entries(file: BinaryIO) -> Iterator[ArchiveEntry]:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                with archive.open(entry) as content:
                    yield entry.filename, content.read
