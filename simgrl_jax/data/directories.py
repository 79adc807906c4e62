"""The data and cache directories, and helpers for their contents."""

import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from simgrl_jax.file_io import expand_path


def get_cache_directory() -> Path:
    """The writable directory for derived files: `SIMGRL_CACHE_DIR`, or the user's cache directory."""
    return expand_path(os.environ.get("SIMGRL_CACHE_DIR") or platformdirs.user_cache_dir("simgrl_jax"))


def get_data_directory() -> Path:
    """The directory of data sets, which may be read-only: `SIMGRL_DATA_DIR`, or `data` in the cache directory."""
    return expand_path(os.environ.get("SIMGRL_DATA_DIR") or get_cache_directory() / "data")


def has_content(directory: Path) -> bool:
    """Whether `directory` exists and has an entry that is not hidden. Partial downloads are hidden."""
    return any(directory.glob("[!.]*"))


def format_name_list(names: Sequence[str], limit: int = 10) -> str:
    """Joins the first `limit` of `names` for a message, and counts the rest."""
    # A control character or an undecodable byte in a name must not reach the terminal.
    listed = ", ".join(name if name.isprintable() else repr(name) for name in names[:limit])
    return f"{listed} and {len(names) - limit:,} more" if len(names) > limit else listed
