"""The replay buffer's frames on disk. Each frame is written once, to an immutable chunk file."""

import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from simgrl_jax.file_io import write_atomically
from simgrl_jax.replay import buffer

CHUNK_BYTES = 2**26  # The maximum size of a chunk file, and of one transfer between device and host.

_read_frames = jax.jit(buffer.read_frames)
_write_frames = jax.jit(buffer.write_frames, donate_argnums=0)


class Chunk(NamedTuple):
    """The raw bytes of frames `start` to `stop - 1`."""

    start: int
    stop: int
    checksum: int

    @property
    def name(self) -> str:
        return f"{self.start:010}-{self.stop:010}-{self.checksum:08x}.bin"


def count_frames_per_chunk(frames: jax.Array) -> int:
    return max(1, CHUNK_BYTES * len(frames) // frames.size)


def _get_block_length(frames: jax.Array) -> int:
    """Frames are transferred in blocks of a fixed length, so that all chunks share one compilation."""
    return min(len(frames), count_frames_per_chunk(frames))


def read_block(frames: jax.Array, start: int, stop: int) -> tuple[jax.Array, int]:
    """Queues a copy of the block that begins at frame `start`. Returns it, and its frame count before `stop`."""
    length = _get_block_length(frames)
    return _read_frames(frames.addressable_data(0), np.arange(start, start + length)), min(length, stop - start)


def write_chunk(directory: Path, start: int, block: jax.Array, count: int) -> Chunk:
    """Writes the first `count` frames of `block` to `directory`."""
    data = np.asarray(block)[:count].data
    chunk = Chunk(start, start + count, zlib.crc32(data))
    with write_atomically(directory / chunk.name) as temporary_path:
        temporary_path.write_bytes(data)
    return chunk


def restore_frames(frames: jax.Array, directory: Path, chunks: list[Chunk]) -> jax.Array:
    """Writes `chunks` into the ring buffer `frames`, which is donated. Newer frames overwrite older ones."""
    length = _get_block_length(frames)
    for chunk in chunks:
        values = np.fromfile(directory / chunk.name, np.uint8).reshape(-1, *frames.shape[1:])
        numbers = np.arange(chunk.start, chunk.start + length)
        block = np.pad(values, [(0, length - len(values)), (0, 0), (0, 0), (0, 0)])
        # Blocking prevents the host from loading all chunks into memory before the device has consumed them.
        frames = _write_frames(frames, np.where(numbers < chunk.stop, numbers, -1), block).block_until_ready()
    return frames
