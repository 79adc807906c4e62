"""JAX's persistent compilation cache, with atomic writes and recovery from corrupt entries.

JAX writes an entry in place and never overwrites one, so a kill or a full disk leaves it truncated permanently. It has
no public hook for the cache's storage, so this module replaces the class that it instantiates.
"""

import contextlib
import functools
import tempfile
from pathlib import Path

import jax
from jax._src import compilation_cache, lru_cache

from simgrl_jax.data.directories import get_cache_directory
from simgrl_jax.file_io import print_warning, write_bytes


class AtomicCache(lru_cache.LRUCache):
    def get(self, key: str) -> bytes | None:
        """Returns the entry for `key`, or None if it is missing, unreadable or corrupt."""
        try:
            if (value := super().get(key)) is None or compilation_cache.decompress_executable(value):
                return value
        except OSError:
            return None
        except Exception:  # The exception type depends on the compression library that JAX selected.
            pass
        with contextlib.suppress(OSError):
            self._get_entry_path(key).unlink()
        return None

    def put(self, key: str, value: bytes) -> None:
        """Stores `value` unless the directory is full or read-only. JAX calls this only if no entry could be loaded."""
        try:
            if self.eviction_enabled or "://" in str(self.path):  # These need JAX's lock or its remote file access.
                super().put(key, value)
            else:
                write_bytes(Path(self._get_entry_path(key)), value)
        except OSError as error:
            _warn_unwritable(str(self.path), error.strerror)

    def _get_entry_path(self, key: str) -> Path:
        return self.path / f"{key}{lru_cache._CACHE_SUFFIX}"


@functools.cache
def configure_compilation_cache() -> None:
    """Enables the cache once per process, in JAX's configured directory, or else under `get_cache_directory()`."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.LRUCache = AtomicCache  # type: ignore[misc]
    compilation_cache.reset_cache()  # An earlier compilation may have instantiated JAX's class.

    directory = str(jax.config.values["jax_compilation_cache_dir"])
    if not directory or "://" in directory or not jax.config.values["jax_enable_compilation_cache"]:
        return
    is_directory = False
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        is_directory = True
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        _warn_unwritable(directory, error.strerror)
        # XLA writes its GPU autotuning results to the same directory, outside JAX's error handling.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        jax.config.update("jax_enable_compilation_cache", is_directory)  # A read-only cache is still read.


@functools.cache  # One message for each cause, not for each program.
def _warn_unwritable(directory: str, cause: str | None) -> None:
    print_warning(
        f"Cannot write to the compilation cache {directory}: {cause}. The next start will compile again. "
        "Set SIMGRL_CACHE_DIR, or JAX_COMPILATION_CACHE_DIR if you use it, to a writable directory."
    )
