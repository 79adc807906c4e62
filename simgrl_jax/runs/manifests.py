"""A checkpoint's `manifest.json`: the host's state, and the CRC-32 of every file that the checkpoint needs."""

import json
import zlib
from pathlib import Path

from simgrl_jax.file_io import Row
from simgrl_jax.runs.frame_chunks import Chunk
from simgrl_jax.runs.migrations import migrate_manifest

_FILE_NAME = "manifest.json"


def _compute_checksum(manifest: Row) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def write_manifest(checkpoint: Path, host_state: Row, chunks: list[Chunk]) -> None:
    """Writes the manifest of the directory `checkpoint`, whose other files must be complete."""
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    checksums = {path.relative_to(checkpoint).as_posix(): zlib.crc32(path.read_bytes()) for path in paths}
    manifest = host_state | {"chunks": chunks, "files": checksums}
    (checkpoint / _FILE_NAME).write_text(json.dumps(manifest | {"checksum": _compute_checksum(manifest)}))


def read_manifest(checkpoint: Path) -> Row:
    """The manifest in the current format. Raises `ValueError` if its own checksum does not match."""
    manifest = json.loads((checkpoint / _FILE_NAME).read_bytes())
    if manifest.pop("checksum") != _compute_checksum(manifest):
        raise ValueError(f"{_FILE_NAME} fails its checksum")
    return migrate_manifest(manifest) | {"chunks": [Chunk(*row) for row in manifest["chunks"]]}


def verify_files(manifest: Row, checkpoint: Path, frame_directory: Path) -> None:
    """Raises `ValueError` or `OSError` if a file that `manifest` lists is corrupt or missing."""
    checksums = {checkpoint / name: checksum for name, checksum in manifest["files"].items()}
    checksums |= {frame_directory / chunk.name: chunk.checksum for chunk in manifest["chunks"]}
    for path, checksum in checksums.items():
        if zlib.crc32(path.read_bytes()) != checksum:
            raise ValueError(f"{path.name} fails its checksum")
