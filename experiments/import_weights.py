"""python -m experiments.import_weights weights.npz --task finger_spin"""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated

import tyro

import simgrl_jax
from simgrl_jax import commands
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.setting_flags import describe_default


@dataclasses.dataclass(frozen=True)
class Flags:
    """Converts weights from the authors' PyTorch code to a run directory for evaluate, saliency and report."""

    file: tyro.conf.Positional[Path]
    """An .npz, or with the torch extra a tensor-only .pt, with the state_dicts of the actor and the critic."""
    task: str
    """The task that the weights were trained on."""
    algorithm: Annotated[str | None, describe_default(Settings.algorithm)] = None
    """The algorithm that trained them. Required for an image-level frame stack."""
    seed: int = 0
    """The seed that they were trained with. It determines the evaluation's episodes."""
    steps: int = Settings.steps
    """The number of agent steps that they were trained for."""
    action_repeat: Annotated[int | None, describe_default("the paper's value for the task")] = None
    """The action repeat that they were trained with."""
    run_dir: Annotated[Path | None, describe_default("runs/<task>-<algorithm>-imported-seed<seed>")] = None
    """The run directory to create."""
    json: bool = False
    """Print only the directory on standard output, as JSON."""


def import_weights(flags: Flags) -> dict[str, Path]:
    overrides = {name: getattr(flags, name) for name in ("task", "algorithm", "seed", "steps", "action_repeat")}
    Config(**overrides)  # rejects an invalid value before the slow imports
    run_dir = simgrl_jax.import_weights(flags.file, flags.run_dir, **overrides)
    print(f"Imported into {run_dir}\nNext: python -m experiments.evaluate {shlex.quote(str(run_dir))}")
    return {"run_dir": run_dir}


if __name__ == "__main__":
    commands.run_command(Flags, import_weights, "experiments.import_weights")
