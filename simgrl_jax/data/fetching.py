"""Installs data sets in the data directory, from a server or from a local copy."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock
import pooch

from simgrl_jax.data import clips
from simgrl_jax.data.archives import extract_archive
from simgrl_jax.data.catalog import DATA_COMMAND, DATA_SETS, Archive, DataSet, format_bytes, resolve_data_set
from simgrl_jax.data.directories import format_name_list, get_data_directory, has_content
from simgrl_jax.data.downloads import download_file
from simgrl_jax.data.inventory import DataSetReport, inspect_data_set, inspect_images, verify_data
from simgrl_jax.data.progress import show_progress, track_progress
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.file_io import expand_path, get_free_disk_bytes, write_atomically

DOWNLOAD_DIRECTORY = ".downloads"  # in the data directory, for locks and archives that await extraction
EXTRACTED_SIZE_RATIO = 1.15  # Small files need more disk space than their archive: each fills whole blocks.
MAX_VERIFIED_BYTES = 10**9  # Verifying a larger data set takes minutes, so only the `verify` command does it.
CHECKOUT_DATA_DIRECTORY = "src/env/data"  # the clips' directory in a DMControl-GB checkout

Origin = str | Path  # A server's URL, or the path of a local copy.


def fetch_data_sets(
    names: Sequence[str],
    source: str | Path | None = None,
    on_result: Callable[[DataSetReport], None] = lambda report: None,
) -> list[DataSetReport]:
    """Fetches the missing files of the data sets `names`. A failure of one does not stop the others.

    Args:
        source: Replaces the publishers' servers: a mirror's URL, an archive, or a directory such as a DMControl-GB
            checkout. With a path, empty `names` selects every data set in it.
        on_result: Called with each data set's report as soon as it is available.

    Raises:
        Refusal: For an unknown name, a `source` without the data, or a data directory that is read-only or too full.
    """
    origins = _resolve_origins([resolve_data_set(name) for name in names], source)
    pending = {data_set: origin for data_set, origin in origins.items() if _needs_fetching(data_set)}
    if pending:
        _check_disk_space(pending)
    for data_set, origin in pending.items():
        size = f"{data_set.download_size} " if isinstance(origin, str) else ""
        print(f"{data_set.name}: {size}from {origin} into {data_set.install_directory}", flush=True)

    reports = []
    for data_set, origin in origins.items():
        try:
            if data_set in pending:
                _fetch_data_set(data_set, origin)
            reports.append(
                verify_data(data_set) if data_set.size_bytes <= MAX_VERIFIED_BYTES else inspect_data_set(data_set)
            )
        except (Stop, OSError) as error:
            directory = data_set.find_directory()
            reports.append(
                DataSetReport(data_set.name, "faulty" if directory else "missing", directory, problem=str(error))
            )
        on_result(reports[-1])
    return reports


def _resolve_origins(requested: list[DataSet], source: str | Path | None) -> dict[DataSet, Origin]:
    if source is None or str(source).lower().startswith(("http://", "https://")):
        if not requested:
            sizes = ", ".join(f"{name} ({data_set.download_size})" for name, data_set in DATA_SETS.items())
            raise Refusal(f"Specify the data sets to fetch: {sizes}.")
        return {data_set: str(source or data_set.base_url).rstrip("/") for data_set in requested}
    root = expand_path(source).absolute()
    if not root.exists():
        raise Refusal(f"The --from path {root} does not exist. Give a directory, an archive or a mirror's http(s) URL.")
    candidates = requested or list(DATA_SETS.values())
    copies = {data_set: copy for data_set in candidates if (copy := _find_copy(data_set, root, len(requested) == 1))}
    missing = [data_set for data_set in candidates if data_set not in copies]
    if missing and (requested or not copies):
        directories = [f"{Path(layout).name}/" for data_set in missing for layout in data_set.layouts]
        files = [data_set.archive.file for data_set in missing if data_set.archive]
        raise Refusal(
            f"Found no {' or '.join(data_set.name for data_set in missing)} in {root}. Give the path of "
            f"{', '.join(dict.fromkeys(directories + files))} or of its parent. Extract any other archive first."
        )
    return dict(copies)


def _find_copy(data_set: DataSet, root: Path, is_only_request: bool) -> Path | None:
    """The directory or archive of `data_set`, where `root` is that path or an ancestor in a known layout."""
    archive = data_set.archive
    if root.is_file():
        return root if archive and (root.name == archive.file or root.stat().st_size == data_set.size_bytes) else None
    layouts = [Path(CHECKOUT_DATA_DIRECTORY, layout).parts for layout in data_set.layouts]
    candidates = [root.joinpath(*parts[start:]) for parts in layouts for start in range(len(parts))]
    # Clips are verified individually, so their directory may have any name.
    if any(root.resolve().name == parts[-1] for parts in layouts) or (is_only_request and any(root.glob("video*.mp4"))):
        candidates.append(root)
    if directory := next(filter(has_content, candidates), None):
        return directory
    return root / archive.file if archive and (root / archive.file).is_file() else None


def _needs_fetching(data_set: DataSet) -> bool:
    return data_set.find_directory() is None if data_set.archive else bool(clips.find_invalid_clips(data_set.name))


def _check_disk_space(origins: dict[DataSet, Origin]) -> None:
    directory = get_data_directory().absolute()
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise Refusal(f"Cannot write to {directory}. Set SIMGRL_DATA_DIR to a writable directory.")
    required_bytes = 0.0
    for data_set, origin in origins.items():
        if data_set.archive is None:
            required_bytes += data_set.size_bytes
        elif isinstance(origin, str):
            downloaded_bytes = sum(
                path.stat().st_size for path in (directory / DOWNLOAD_DIRECTORY).glob(f"*{data_set.archive.file}")
            )
            required_bytes += (1 + EXTRACTED_SIZE_RATIO) * data_set.size_bytes - downloaded_bytes
        elif origin.is_file():
            required_bytes += EXTRACTED_SIZE_RATIO * data_set.size_bytes
    if required_bytes > (free_bytes := get_free_disk_bytes(directory)):
        raise Refusal(
            f"Fetching needs {format_bytes(required_bytes)} in {directory}, which has {format_bytes(free_bytes)} free. "
            "Free disk space, or set SIMGRL_DATA_DIR to a directory on another disk."
        )


def _fetch_data_set(data_set: DataSet, origin: Origin) -> None:
    with _lock_data_set(data_set.name):
        if not _needs_fetching(data_set):  # Another process has just fetched it.
            return
        for path in (data_set.install_directory, get_data_directory() / data_set.name):
            if path.is_symlink() and not path.exists():  # The linked copy has moved.
                path.unlink()
        if data_set.archive is None:
            _fetch_clips(data_set.name, origin)
        elif isinstance(origin, Path) and origin.is_dir():
            _link_copy(data_set, origin)
        else:
            _fetch_archive(data_set, data_set.archive, origin)


@contextlib.contextmanager
def _lock_data_set(name: str) -> Iterator[None]:
    lock = filelock.FileLock(get_data_directory() / DOWNLOAD_DIRECTORY / f"{name}.lock")
    try:
        acquired_lock = lock.acquire(blocking=False)
    except filelock.Timeout:
        print(f"Waiting for another process, which is fetching {name}.", flush=True)
        acquired_lock = lock.acquire()
    with acquired_lock:
        yield


def _fetch_clips(name: str, origin: Origin) -> None:
    checksums, pending_paths, invalid_names = clips.read_checksums(name), clips.find_invalid_clips(name), []
    for path in track_progress(f"Fetching {name}", pending_paths, len(pending_paths)):
        is_valid = functools.partial(clips.matches_checksum, row=checksums[path])
        if isinstance(origin, str):
            download_file(f"{origin}/{name}/{path.name}", path, is_valid)
        elif is_valid(origin / path.name):
            with write_atomically(path) as temporary_path:
                shutil.copyfile(origin / path.name, temporary_path)
        else:
            invalid_names.append(path.name)
    if invalid_names:
        raise Stop(
            f"Missing or corrupt in {origin}: {format_name_list(invalid_names)}. "
            f"`{DATA_COMMAND} fetch {name}` downloads only those files."
        )


def _fetch_archive(data_set: DataSet, archive: Archive, origin: Origin) -> None:
    def is_valid(path: Path) -> bool:
        print(f"Checking the SHA-256 of {archive.file}.", flush=True)
        return pooch.file_hash(path) == archive.sha256

    download_path = get_data_directory() / DOWNLOAD_DIRECTORY / archive.file
    if isinstance(origin, str):
        with show_progress(f"Downloading {archive.file}", data_set.size_bytes) as on_progress:
            download_file(f"{origin}/{archive.file}", download_path, is_valid, data_set.size_bytes, on_progress)
    elif not is_valid(origin):
        raise Stop(f"{origin} does not match the checksum of {archive.file}. It is truncated or a different file.")
    extract_archive(
        origin if isinstance(origin, Path) else download_path,
        Path(archive.file).suffix,
        archive.member,
        data_set.install_directory,
    )
    if isinstance(origin, str):
        download_path.unlink()


def _link_copy(data_set: DataSet, copy: Path) -> None:
    """Symlinks an extracted `copy` instead of copying it, because it may be tens of gigabytes."""
    print(f"Counting the images in {copy}.", flush=True)
    if problem := inspect_images(copy, data_set).problem:
        raise Stop(f"The copy was not imported. {problem}")
    data_set.install_directory.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        data_set.install_directory.rmdir()
    data_set.install_directory.symlink_to(copy.resolve(), target_is_directory=True)
