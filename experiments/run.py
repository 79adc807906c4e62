"""python -m experiments.run --task finger_spin"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import simgrl_jax
from simgrl_jax import commands
from simgrl_jax.config.user_config import Config
from simgrl_jax.setting_flags import describe_default, flatten_flags, make_flag_groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(make_flag_groups()):  # type: ignore[misc]
    """Trains an agent, with periodic evaluations and checkpoints. The same command again resumes."""

    run_dir: Annotated[Path | None, describe_default("runs/<task>-<algorithm>-<preset>-<overlay>-seed<seed>")] = None
    """The run directory."""
    hosts: Annotated[int | None, describe_default("detected under Slurm and on a TPU pod, else 1")] = None
    """Processes that train this run together."""
    host_index: Annotated[int | None, describe_default("detected")] = None
    """This host's index, from 0."""
    coordinator: Annotated[str | None, describe_default("detected")] = None
    """The address of host 0 and an unused port on it, such as node1:7000."""
    json: bool = False
    """Print only the result on standard output, as JSON."""


def run_training(flags: Flags) -> dict[str, Any]:
    config = Config(**{name: value for name, value in flatten_flags(flags).items() if name != "json"})
    return dataclasses.asdict(simgrl_jax.train(config))


if __name__ == "__main__":
    commands.run_command(Flags, run_training, "experiments.run")
