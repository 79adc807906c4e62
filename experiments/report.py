"""python -m experiments.report DIR... --out DIR"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import simgrl_jax
from simgrl_jax import commands
from simgrl_jax.errors import Refusal


@dataclasses.dataclass(frozen=True)
class Flags:
    """Writes tables and plots of runs, as HTML, Markdown, LaTeX and CSV. Needs neither JAX nor OpenGL."""

    directories: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(help_behavior_hint="(required)")]
    """Run directories, or directories that contain runs at any depth."""
    out: Path = Path("report")
    """The output directory. An earlier report there is replaced."""
    published: Literal["matching", "all", "none"] = "matching"
    """Which published scores to show: those of the algorithms that were run, all, or none."""
    rho: str = "auto"
    """The quantile at which to show TID: auto, or a number that was passed to experiments.saliency."""
    json: bool = False
    """Print only the tables' rows and the files' paths on standard output, as JSON."""


def write_report(flags: Flags) -> dict[str, Any]:
    if not flags.directories:
        raise Refusal("Give at least one run directory, or a directory that contains runs, such as runs.")
    result = simgrl_jax.report(flags.directories, flags.out, published=flags.published, rho=flags.rho)
    print(f"{result.pop('summary')}\nThe complete report is {result['files'][0]}")
    return result


if __name__ == "__main__":
    commands.run_command(Flags, write_report, "experiments.report")
