"""Lists the files of a directory tree, in an order that depends on their names alone."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path


def list_files(
    directory: Path, suffixes: tuple[str, ...], deduplicate_files: bool = True
) -> Iterator[tuple[str, str | None]]:
    """Yields each file's name, relative to `directory`, and a signature that changes whenever the file does.

    Links are followed. A directory with several links appears once, and so does a file if `deduplicate_files`.
    Hidden files and directories are skipped. The signature is one of:

    - for a regular file with one of the lower-case `suffixes`: its size in bytes, a space and its timestamps;
    - "" for an unreadable directory, or a dangling link with one of `suffixes`;
    - None for any other entry, which the caller should report as ignored.
    """
    root = directory.resolve()
    visited_paths: set[str] = set()

    def walk_directory(parent: Path, prefix: str) -> Iterator[tuple[str, str | None]]:
        # Some file systems store accents decomposed, which would change the order.
        for entry in sorted(os.scandir(parent), key=lambda each: (unicodedata.normalize("NFC", each.name), each.name)):
            target = os.path.realpath(entry) if entry.is_symlink() else entry.path
            if entry.name.startswith(".") or target in visited_paths:
                continue
            name, has_suffix, is_directory = prefix + entry.name, entry.name.lower().endswith(suffixes), False
            try:
                if is_directory := entry.is_dir():
                    visited_paths.add(target)
                    # A link to an ancestor is a cycle, and would also include the siblings of `directory`.
                    if root.is_relative_to(target) or parent.is_relative_to(target):
                        yield name, None
                    else:
                        yield from walk_directory(Path(target), f"{name}/")
                elif has_suffix:
                    if deduplicate_files:
                        visited_paths.add(target)
                    status = entry.stat()
                    signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                    yield name, signature if entry.is_file() else None
                else:
                    yield name, None
            except OSError:
                yield name, "" if has_suffix or is_directory else None

    return walk_directory(root, "")
