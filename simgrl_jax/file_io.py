"""Paths, disk space, and writes that leave a file readable if the process is killed."""

import contextlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from simgrl_jax.errors import Refusal

Row = dict[str, Any]
TEMPORARY_PREFIX = ".partial-"


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~` as a shell does. `Path.expanduser` raises for an unknown user, as in `~draft`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a unique temporary path for a file or a directory.

    It is renamed to `path` if the block succeeds, and removed otherwise.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):  # must not hide the error of the write
            shutil.rmtree(temporary_path) if temporary_path.is_dir() else temporary_path.unlink()


def get_free_disk_bytes(path: Path) -> int:
    """The free space on the disk of `path`, which need not exist yet."""
    path = path.absolute()
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def count_directory_bytes(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


def print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def report_write_error(path: Path, on_error: Callable[[str], None]) -> Iterator[None]:
    """Passes a failure to write `path` to `on_error` as a message, so that the caller's other results are kept."""
    try:
        yield
    except OSError as error:
        on_error(f"Cannot write {path}: {error.strerror or error}.")


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_rows(path: Path) -> list[Row]:
    """The complete rows of a JSONL log. A last line without a newline is truncated or still being written."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            raise Refusal(f"Line {number} of {path} is not JSON. Repair or remove that line.") from None
    return rows


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_bytes(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
