"""python -m experiments.data list|fetch|verify"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from simgrl_jax import commands
from simgrl_jax.data.catalog import DATA_COMMAND, DATA_SETS, DataSet, resolve_data_set
from simgrl_jax.data.directories import format_name_list, get_data_directory
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import expand_path
from simgrl_jax.setting_flags import describe_default

if TYPE_CHECKING:
    from simgrl_jax.data.inventory import DataSetReport


@dataclasses.dataclass(frozen=True)
class Flags:
    """Lists, fetches and verifies the data sets in SIMGRL_DATA_DIR. Exits 1 if one is faulty or cannot be fetched."""

    action: tyro.conf.Positional[Literal["list", "fetch", "verify"]]
    """list prints each data set's size and state. fetch downloads missing files. verify reads every file."""
    names: Annotated[
        tyro.conf.Positional[tuple[str, ...]],
        tyro.conf.arg(metavar="[NAME ...]"),
        describe_default("all for list, those present for verify"),
    ] = ()
    """video_easy, video_hard, davis, places365 or places365_val. verify also accepts a directory of overlay images."""
    source: Annotated[
        str | None, tyro.conf.arg(name="from", metavar="PATH|URL"), describe_default("the publisher's URL")
    ] = None
    """Fetch from a local copy, such as a DMControl-GB checkout or an archive, or from a mirror. With a path and no
    names, every data set in it is imported."""
    json: bool = False
    """Print only a row for each data set on standard output, as JSON."""


def run_data_command(flags: Flags) -> list[dict[str, Any]]:
    if flags.source is not None and flags.action != "fetch":
        raise Refusal(f"--from applies only to fetch, not to {flags.action}.")
    if flags.action == "verify":
        return [
            dataclasses.asdict(report) for report in _verify_targets([_resolve_target(name) for name in flags.names])
        ]
    names = [resolve_data_set(name).name for name in flags.names]  # before the slow imports
    if flags.action == "list":
        return _print_data_sets(names)
    from simgrl_jax.data.fetching import fetch_data_sets

    return [dataclasses.asdict(report) for report in fetch_data_sets(names, flags.source, _print_report)]


def _print_data_sets(names: list[str]) -> list[dict[str, Any]]:
    from simgrl_jax.data.inventory import list_data_sets

    rows = [row for row in list_data_sets() if row["name"] in (names or DATA_SETS)]
    print(f"{'Data set':<15}{'State':<12}{'Download':<16}For")
    for row in rows:
        print(f"{row['name']:<15}{row['state']:<12}{DATA_SETS[row['name']].download_size:<16}{row['use']}")
    print(
        f"Data directory: {get_data_directory()}. "
        f"`{DATA_COMMAND} fetch NAME` downloads one, under its owner's terms of use."
    )
    return rows


def _resolve_target(name: str) -> DataSet | Path:
    try:
        return resolve_data_set(name)
    except Refusal as error:
        if name and (directory := expand_path(name)).is_dir():
            return directory
        raise Refusal(f"{error} It is not a directory either.") from None


def _verify_targets(targets: list[DataSet | Path]) -> list["DataSetReport"]:
    present = [data_set for data_set in DATA_SETS.values() if data_set.find_directory()]
    if not targets and not present:
        raise Refusal(
            f"There is no data set to verify in {get_data_directory()}. "
            f"`{DATA_COMMAND} list` shows what can be fetched."
        )
    from simgrl_jax.data.inventory import verify_data

    reports = []
    for target in targets or present:
        reports.append(verify_data(target))
        _print_report(reports[-1])
    return reports


def _print_report(report: "DataSetReport") -> None:
    if report.problem:
        print(f"{report.name}: {report.state.upper()}. {report.problem}", flush=True)
    else:
        print(f"{report.name}: {report.count:,} {report.unit} in {report.folder}, hash {report.hash}", flush=True)
    if report.ignored_files:
        print(
            f"{report.name}: Ignored files that are not images: {format_name_list(report.ignored_files, 100)}.",
            flush=True,
        )


if __name__ == "__main__":
    raise SystemExit(
        any(row.get("problem") for row in commands.run_command(Flags, run_data_command, "experiments.data"))
    )
