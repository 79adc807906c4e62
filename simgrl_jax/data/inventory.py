"""Lists and verifies the data sets on this machine."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from simgrl_jax.data import clips
from simgrl_jax.data.archives import MANIFEST_NAME, compare_with_manifest
from simgrl_jax.data.catalog import DATA_COMMAND, DATA_SETS, DataSet
from simgrl_jax.data.directories import format_name_list
from simgrl_jax.data.photographs import find_photographs
from simgrl_jax.data.progress import track_progress
from simgrl_jax.data.scanning import hash_images
from simgrl_jax.errors import Refusal


@dataclasses.dataclass(frozen=True)
class DataSetReport:
    """The result of checking a data set or an image directory. The field names are `--json` keys.

    Attributes:
        count: The number of `unit` found.
        hash: The digest of the contents. For clips and overlay images, it is the one that a run records.
        bad_files: Every file that is missing or corrupt, relative to `folder`.
        problem: The error message, with a hint.
        ignored_files: Every entry of an image directory that is not read as an image, relative to `folder`.
    """

    name: str
    state: Literal["present", "missing", "faulty"]
    folder: Path | None = None
    count: int | None = None
    unit: str | None = None
    hash: str | None = None
    bad_files: tuple[str, ...] = ()
    problem: str | None = None
    ignored_files: tuple[str, ...] = ()


def list_data_sets() -> list[dict[str, Any]]:
    """A row with each data set's size and state. Reads no file contents."""
    rows = []
    for name, data_set in DATA_SETS.items():
        directory = data_set.find_directory()
        state = "present" if data_set.archive or clips.has_benchmark_clips(name) else "incomplete"
        rows.append(
            {
                "name": name,
                "state": state if directory else "missing",
                "download_bytes": data_set.size_bytes,
                "download_bytes_exact": data_set.size_is_exact,
                "use": data_set.purpose,
                "folder": directory,
                "address": f"{data_set.base_url}/{data_set.archive.file if data_set.archive else name}",
            }
        )
    return rows


def verify_data(target: DataSet | Path) -> DataSetReport:
    """Reads every file of a data set, or decodes every image in a user's directory."""
    report = inspect_data_set(target) if isinstance(target, DataSet) else inspect_images(target)
    directory = report.folder
    if directory is None or report.hash is None or report.unit == "clips":  # Clips have already been read.
        return report
    photographs, label = find_photographs(str(directory)), f"Checking {report.name}"
    if isinstance(target, DataSet) and (directory / MANIFEST_NAME).exists():
        checks = compare_with_manifest(directory)
    else:
        checks = zip(
            photographs.names, map(bool, hash_images(directory, photographs.names, photographs.formats)), strict=True
        )
    bad_files = sorted(
        {
            *report.bad_files,
            *(name for name, is_valid in track_progress(label, checks, photographs.count) if not is_valid),
        }
    )
    if not bad_files:
        return report
    if isinstance(target, DataSet):
        return dataclasses.replace(
            report,
            state="faulty",
            bad_files=tuple(bad_files),
            problem=_describe_bad_files(bad_files) + _format_refetch_hint(target),
        )
    count, problem = (
        len(set(photographs.names).difference(bad_files)),
        f"{_describe_bad_files(bad_files)} Training skips them.",
    )
    return dataclasses.replace(report, state="faulty", count=count, bad_files=tuple(bad_files), problem=problem)


def inspect_data_set(data_set: DataSet) -> DataSetReport:
    """Counts the items of `data_set`, and applies the checks that the start of a run does."""
    name, directory = data_set.name, data_set.find_directory()
    if directory is None:
        return DataSetReport(name, "missing", problem=data_set.fetch_hint)
    if data_set.archive:
        report = inspect_images(directory, data_set)
        return dataclasses.replace(report, problem=report.problem and report.problem + _format_refetch_hint(data_set))
    paths, bad_files = list(clips.read_checksums(name)), [path.name for path in clips.find_invalid_clips(name)]
    if bad_files:
        problem = f"{_describe_bad_files(bad_files)} `{DATA_COMMAND} fetch {name}` downloads only those files."
        return DataSetReport(
            name, "faulty", directory, len(paths) - len(bad_files), "clips", None, tuple(bad_files), problem
        )
    return DataSetReport(name, "present", directory, len(paths), "clips", clips.compute_digest(paths))


def inspect_images(directory: Path, data_set: DataSet | None = None) -> DataSetReport:
    """Counts the images in `directory`, which must be a complete copy of `data_set` if that is given."""
    problem: str | None
    name, unit = (data_set.name, data_set.unit) if data_set else (str(directory), "images")
    try:
        photographs = find_photographs(str(directory.absolute()))
    except Refusal as error:
        problem = f"{directory} holds no usable image." if data_set else str(error)
        return DataSetReport(name, "faulty", directory, 0, unit, problem=problem)
    count, bad_files, problem = photographs.count, photographs.skipped, None
    if unit == "videos":
        count, gaps = _count_videos(photographs.names)
        bad_files = tuple(sorted({*bad_files, *gaps}))
    if bad_files:
        problem = _describe_bad_files(bad_files)
    elif data_set and (count < data_set.count or (count > data_set.count and unit != "videos")):
        problem = f"{directory} holds {count:,} {unit}, and {name} has {data_set.count:,}."
    return DataSetReport(
        name,
        "faulty" if problem else "present",
        directory,
        count,
        unit,
        photographs.digest,
        bad_files,
        problem,
        photographs.ignored,
    )


def _count_videos(names: Sequence[str]) -> tuple[int, set[str]]:
    """The number of directories with DAVIS's frame numbering, and the missing frames that precede an existing one."""
    frames = {(match[1], int(match[2])) for name in names if (match := re.fullmatch(r"([^/]+)/(\d{5})\.jpg", name))}
    gaps = {(video, number - 1) for video, number in frames if number} - frames
    return len({video for video, _ in frames}), {f"{video}/{number:05}.jpg" for video, number in gaps}


def _describe_bad_files(names: Sequence[str]) -> str:
    return f"Missing or corrupt: {format_name_list(names)}."


def _format_refetch_hint(data_set: DataSet) -> str:
    return f" Remove {data_set.find_directory()}, then run `{DATA_COMMAND} fetch {data_set.name}`."
