"""`SweepConfig`, and its merge with a sweep file into a validated request. No JAX."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simgrl_jax.config.user_config import Config, make_optional_fields
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import expand_path
from simgrl_jax.sweeps.grid import expand_grid
from simgrl_jax.sweeps.sbatch_options import SbatchOptions, parse_sbatch_words
from simgrl_jax.sweeps.sweep_file import AXES, SETTING_NAMES, convert_to_list, parse_table, read_sweep_file


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SweepFields:
    file: Path | None = None
    tasks: tuple[str, ...] | None = None
    algorithms: tuple[str, ...] | None = None
    seeds: tuple[int, ...] | None = None
    out: Path | None = None
    parallel: int | None = None
    dry_run: bool = False
    slurm: bool = False
    sbatch: tuple[str, ...] = ()
    wait: bool = True


if TYPE_CHECKING:
    SweepConfig = Any
else:
    SweepConfig = dataclasses.make_dataclass(
        "SweepConfig",
        make_optional_fields(SETTING_NAMES),
        bases=(_SweepFields,),
        namespace={
            "__doc__": "The arguments of `sweep`, with a field for each flag of `python -m experiments.sweep`. "
            "A setting applies to every run whose algorithm reads it.",
            "__module__": __name__,
        },
        frozen=True,
        kw_only=True,
    )


@dataclasses.dataclass(frozen=True)
class SweepRequest:
    """A `SweepConfig` and its sweep file, merged and validated.

    Attributes:
        runs: Each run's group name, which may be empty, and its config.
        max_parallel: The limit on concurrent runs, if one is given.
    """

    runs: list[tuple[str, Config]]
    output_directory: Path
    max_parallel: int | None
    sbatch_options: SbatchOptions


def read_request(config: SweepConfig) -> SweepRequest:
    """The fields of `config` take precedence over its sweep file."""
    flags = parse_table(
        {name: value for name in (*AXES, *SETTING_NAMES) if (value := getattr(config, name)) is not None}
    )
    sbatch_options = parse_sbatch_words(convert_to_list(config.sbatch))
    if sbatch_options and not config.slurm:
        raise Refusal("--sbatch has no effect without --slurm. Add --slurm, or remove --sbatch.")
    file_table = read_sweep_file(expand_path(config.file)) if config.file else {}
    max_parallel = file_table.get("parallel") if config.parallel is None else config.parallel
    if max_parallel is not None and (type(max_parallel) is not int or max_parallel < 1):
        raise Refusal(f"parallel must be an integer of at least 1, not {max_parallel!r}.")
    return SweepRequest(
        runs=expand_grid(flags, file_table),
        output_directory=expand_path(config.out or file_table.get("out", "runs")),
        max_parallel=max_parallel,
        sbatch_options=file_table.get("sbatch", {}) | sbatch_options,
    )
