"""A run directory: the paths of its files, its record and its lock."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import filelock

from simgrl_jax import __version__
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row, count_directory_bytes, get_free_disk_bytes
from simgrl_jax.runs.migrations import migrate_record

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "mujoco", "dm_control")


def get_versions() -> dict[str, str]:
    installed = {name: each.version for name in _PACKAGES for each in importlib.metadata.distributions(name=name)}
    return {"simgrl_jax": __version__, "python": platform.python_version()} | installed


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def policy(self) -> Path:
        return self.path / "policy.npz"

    @property
    def recordings(self) -> Path:
        return self.path / "recordings"

    def read_record(self) -> Row | None:
        """The contents of `config.json` in the current format, or None if no run has started."""
        if not self.config.exists():
            for path in (self.metrics, self.evaluations, self.checkpoints, self.policy):
                if path.exists():
                    raise Refusal(f"{self.path} contains {path.name} but no config.json. Choose another run directory.")
            return None
        try:
            return migrate_record(dict(json.loads(self.config.read_bytes())), self.config)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise Refusal(
                f"{self.config} is corrupt ({error!r}). Repair it, or choose another run directory."
            ) from None

    def list_checkpoint_steps(self) -> list[int]:
        """The steps of the complete checkpoints, newest first."""
        return sorted((int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal()), reverse=True)

    def check_disk_space(self, required_bytes: int) -> None:
        """Raises `Refusal` unless the directory can grow to `required_bytes`."""
        free_bytes, used_bytes = get_free_disk_bytes(self.path), count_directory_bytes(self.checkpoints)
        if required_bytes > free_bytes + used_bytes:
            raise Refusal(
                f"{self.path} needs {required_bytes - used_bytes:,} more bytes for its checkpoints, and its disk has "
                f"{free_bytes:,} free. Free disk space, choose another --run-dir, or start a run with a lower "
                "--replay-capacity."
            )

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Holds the write lock. The operating system releases it when the process ends, also after a kill."""
        lock, owner_path = filelock.FileLock(self.path / ".lock"), self.path / ".owner"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            owner = owner_path.read_text() if owner_path.exists() else "another process"
            raise Refusal(f"{self.path} is in use by {owner}. Wait for it, or choose another run directory.") from None
        except OSError as error:
            raise Refusal(f"Cannot write to {self.path}: {error.strerror}. Choose another run directory.") from None
        try:
            owner_path.write_text(f"process {os.getpid()} on {platform.node()}")
            yield
        finally:
            owner_path.unlink(missing_ok=True)
            lock.release()
