"""A temporary path with a fixed name, so that the next fetch can resume after the process is killed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def stage_path(path: Path) -> Iterator[Path]:
    """Yields a path that is renamed to `path` on success and kept on failure. Needs the data set's lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged_path = path.with_name(f".partial-{path.name}")
    yield staged_path
    staged_path.replace(path)
