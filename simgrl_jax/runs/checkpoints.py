"""Writes, verifies and prunes a run's checkpoints.

`checkpoints/<step>/` contains `arrays/` and `manifest.json`, and gets that name only when it is complete. The replay
buffer's frames are in `checkpoints/frames/`, shared between checkpoints.
"""

import functools
import shutil
from collections.abc import Callable

import jax
import numpy as np

from simgrl_jax.distributed.hosts import Hosts
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import TEMPORARY_PREFIX, Row, write_atomically
from simgrl_jax.runs import frame_chunks
from simgrl_jax.runs.array_store import read_arrays, write_arrays
from simgrl_jax.runs.async_writer import AsyncWriter
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.manifests import read_manifest, verify_files, write_manifest

MAX_CHECKPOINTS = 2  # The older one is the fallback if the newer is corrupt.


class Checkpoints:
    """Every host restores, and the primary host writes. A save blocks the run only for a copy of the arrays."""

    def __init__(self, directory: RunDirectory, hosts: Hosts, writer: AsyncWriter) -> None:
        self._run_directory = RunDirectory(directory.path.absolute())
        self._directory = self._run_directory.checkpoints
        self._frame_directory = self._directory / "frames"
        self._hosts, self._writer = hosts, writer
        self.newest_step: int | None = None  # of the last checkpoint restored or started
        self._queued_frame_count = 0
        # After a restore, only the writer's thread accesses these two.
        self._chunks_by_step: dict[int, list[frame_chunks.Chunk]] = {}  # oldest first
        self._written_chunks: list[frame_chunks.Chunk] = []

    def queue_frames(self, frames: jax.Array, frame_count: int, min_count: int | None = None) -> None:
        """Queues the new frames for writing while they fill a chunk, so that few remain for the next `save`."""
        min_count = min_count or frame_chunks.count_frames_per_chunk(frames)
        while self._hosts.is_primary and frame_count - self._queued_frame_count >= min_count:
            start = max(self._queued_frame_count, frame_count - len(frames))
            block, length = frame_chunks.read_block(frames, start, frame_count)
            self._writer.submit(functools.partial(self._write_frames, start, block, length))
            self._queued_frame_count = start + length

    def save(
        self, step: int, host_state: Row, arrays: dict[str, jax.Array], frames: jax.Array, frame_count: int
    ) -> None:
        """Starts a checkpoint, which is complete once the writer has finished its jobs."""

        def queue_checkpoint() -> None:
            self.queue_frames(frames, frame_count, min_count=1)
            # Copied, because on a CPU these are views of buffers that the next update overwrites.
            copies = jax.tree.map(np.array, jax.device_get(arrays))
            self._writer.submit(functools.partial(self._write, step, host_state, copies, frame_count - len(frames)))

        self._hosts.run_on_primary_host(queue_checkpoint)
        self.newest_step = step

    def read_newest(self, warn: Callable[[str], None]) -> tuple[Row, dict[str, np.ndarray]] | None:
        """The manifest and the arrays of the newest valid checkpoint, if there is one."""
        manifests = self._hosts.run_on_all_hosts(lambda: self._read_valid_manifests(warn))
        self._chunks_by_step = {step: manifests[step]["chunks"] for step in sorted(manifests)}
        self.newest_step = step = max(manifests, default=None)
        self._hosts.require_same({"The last checkpoint": step}, "Use a run directory that all hosts share.")
        return None if step is None else (manifests[step], read_arrays(self._directory / str(step)))

    def restore_frames(self, frames: jax.Array, frame_count: int) -> jax.Array:
        """Writes the frames of the checkpoint that `read_newest` returned into `frames`, which is donated."""
        assert self.newest_step is not None
        self._written_chunks, self._queued_frame_count = list(self._chunks_by_step[self.newest_step]), frame_count
        return frame_chunks.restore_frames(frames, self._frame_directory, self._written_chunks)

    def prune(self) -> None:
        """Removes old, corrupt and incomplete checkpoints, and the frames that only they needed."""
        self._chunks_by_step = dict(list(self._chunks_by_step.items())[-MAX_CHECKPOINTS:])
        for step in set(self._run_directory.list_checkpoint_steps()) - set(self._chunks_by_step):
            # Renamed first, so that a kill leaves no partly removed directory under a checkpoint's name.
            (self._directory / str(step)).rename(self._directory / f"{TEMPORARY_PREFIX}old-{step}")
        for directory in self._directory.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(directory)
        required_names = {chunk.name for chunks in self._chunks_by_step.values() for chunk in chunks}
        for path in self._frame_directory.glob("*"):
            if path.name not in required_names:
                path.unlink()

    def _write_frames(self, start: int, block: jax.Array, count: int) -> None:
        self._written_chunks.append(frame_chunks.write_chunk(self._frame_directory, start, block, count))

    def _write(self, step: int, host_state: Row, arrays: dict[str, np.ndarray], oldest_frame: int) -> None:
        self._written_chunks = [chunk for chunk in self._written_chunks if chunk.stop > oldest_frame]
        with write_atomically(self._directory / str(step)) as temporary_path:
            temporary_path.mkdir()
            write_arrays(temporary_path, arrays)
            write_manifest(temporary_path, host_state, self._written_chunks)
        self._chunks_by_step[step] = list(self._written_chunks)
        self.prune()

    def _read_valid_manifests(self, warn: Callable[[str], None]) -> dict[int, Row]:
        steps, manifests = self._run_directory.list_checkpoint_steps()[:MAX_CHECKPOINTS], dict[int, Row]()
        for step in steps:
            checkpoint = self._directory / str(step)
            try:
                manifest = read_manifest(checkpoint)
                if not manifests:  # Only the checkpoint to be restored has all its files read.
                    verify_files(manifest, checkpoint, self._frame_directory)
                manifests[step] = manifest
            except (OSError, ValueError, KeyError) as error:
                warn(f"Checkpoint {checkpoint} is corrupt: {error}")
        if steps and not manifests:
            raise Refusal(
                f"No valid checkpoint in {self._directory}: steps {steps} failed verification. Restore a backup or "
                "set another --run-dir."
            )
        return manifests
