"""python -m experiments.sweep --tasks finger_spin walker_walk --algorithms simgrl svea --seeds 0 1 2"""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any

import tyro

import simgrl_jax
from simgrl_jax import commands
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.settings import Settings
from simgrl_jax.setting_flags import describe_default, flatten_flags, make_flag_groups
from simgrl_jax.sweeps.config import SweepConfig, read_request
from simgrl_jax.sweeps.sweep_file import AXES


@dataclasses.dataclass(frozen=True)
class GridFlags:
    """The sweep has a run for each combination of these."""

    tasks: Annotated[tuple[str, ...] | None, tyro.conf.arg(help_behavior_hint="(required without a file)")] = None
    """Such as finger_spin walker_walk."""
    algorithms: Annotated[tuple[str, ...] | None, describe_default(Settings.algorithm)] = dataclasses.field(
        default=None, metadata={"help": f"Any of {', '.join(ALGORITHMS)}."}
    )
    seeds: Annotated[tuple[int, ...] | None, describe_default("0")] = None
    """Such as 0 1 2 3 4."""


@dataclasses.dataclass(frozen=True)
class SlurmFlags:
    """Running on a cluster."""

    slurm: bool = False
    """Submit the runs to Slurm. This needs the slurm extra."""
    sbatch: Annotated[tuple[str, ...], describe_default("those that --slurm --dry-run prints")] = ()
    """Options for sbatch, such as partition=gpu time=4:00:00."""
    wait: bool = True
    """Monitor the Slurm jobs until they exit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepFlags:
    file: Annotated[tyro.conf.Positional[Path | None], describe_default("no file")] = None
    """A TOML sweep file. Give it before the flags, which override its values."""
    out: Annotated[Path | None, describe_default("runs")] = None
    """The directory for the run directories and logs."""
    parallel: Annotated[int | None, describe_default("one per two cores, if memory allows; on Slurm, all")] = None
    """The maximum number of concurrent runs."""
    dry_run: bool = False
    """Only list the runs, with their memory and disk estimates."""
    json: bool = False
    """Print only the runs on standard output, as JSON."""
    grid_settings: Annotated[GridFlags, tyro.conf.OmitArgPrefixes, tyro.conf.arg(name="grid")]
    slurm_settings: Annotated[SlurmFlags, tyro.conf.OmitArgPrefixes, tyro.conf.arg(name="slurm")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(make_flag_groups(excluded=tuple(AXES.values())), SweepFlags):  # type: ignore[misc]
    """Trains every task with every algorithm and seed. The same command again skips the finished runs, and resumes
    the others.

    Each setting of experiments.run is also a flag here, and applies to every run whose algorithm reads it.
    """


def run_sweep(flags: Flags) -> list[dict[str, Any]]:
    config = SweepConfig(**{name: value for name, value in flatten_flags(flags).items() if name != "json"})
    read_request(config)  # validates before the slow imports
    return [
        {key: getattr(run, key) for key in ("name", "run_dir", "status", "step", "error")}
        | {"log": run.log_path, "job": run.job_id, "evaluations": run.evaluations}
        | {key: getattr(run.settings, key) for key in ("task", "algorithm", "preset", "seed", "steps")}
        | {key: getattr(run.settings, key) for key in ("extension", "options")}
        | dataclasses.asdict(run.resources)
        for run in simgrl_jax.sweep(config)
    ]


if __name__ == "__main__":
    rows = commands.run_command(Flags, run_sweep, "experiments.sweep")
    sys.exit(int(any(row["status"] in ("failed", "interrupted") for row in rows)))
