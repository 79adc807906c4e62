"""python -m experiments.saliency RUN_DIR..."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import tyro

import simgrl_jax
from simgrl_jax import commands
from simgrl_jax.config.modes import DEFAULT_MODES_TEXT, MODES
from simgrl_jax.config.tid import DEFAULT_FIGURE_STEP, DEFAULT_RHOS, DEFAULT_TID_EPISODES, parse_rho
from simgrl_jax.errors import Refusal, parse_choice
from simgrl_jax.file_io import Row
from simgrl_jax.runs.formatting import describe_protocol
from simgrl_jax.runs.result_files import get_default_directory
from simgrl_jax.setting_flags import describe_default


@dataclasses.dataclass(frozen=True)
class TidFlags:
    """What to measure."""

    modes: Annotated[tuple[str, ...], describe_default(DEFAULT_MODES_TEXT)] = ()
    """Any of the modes that experiments.evaluate accepts."""
    rho: tuple[str, ...] = tuple(map(str, DEFAULT_RHOS))
    """The masks' quantiles. auto selects as many pixels as the object has. Figures use the first."""
    episodes: int = DEFAULT_TID_EPISODES
    """Episodes per mode. Six observations are sampled from each."""


@dataclasses.dataclass(frozen=True)
class FigureFlags:
    """Figures and videos of an episode of the first run."""

    pictures: bool = True
    """Write a figure for each mode. With --no-pictures, any number of runs of any tasks is accepted."""
    picture_step: int = DEFAULT_FIGURE_STEP
    """The step that the figure shows."""
    record: bool = False
    """Also write a video of the episode."""
    record_format: Literal["mp4", "gif"] = "mp4"
    """The video's format."""
    out: Annotated[Path | None, describe_default("saliency/ in the first run directory, or beside the policy file")] = (
        None
    )
    """The directory for figures and videos."""


@dataclasses.dataclass(frozen=True)
class Flags:
    """Measures how well policies' saliency matches the task's object (TID), and plots their attributions."""

    run_dirs: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(help_behavior_hint="(required)")]
    """Run directories, or policy.npz files."""
    tid: Annotated[TidFlags, tyro.conf.OmitArgPrefixes]
    figure: Annotated[FigureFlags, tyro.conf.OmitArgPrefixes]
    workers: int = 0
    """Processes that step and render; 0 is one per core. No result depends on it."""
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The device type."""
    trust_code: bool = False
    """Allow importing the policies' extensions, and the modules that their tasks name."""
    json: bool = False
    """Print only the results on standard output, as JSON."""


def _format_result(row: Row) -> str:
    if not row["observations"]:
        return f"  {row['mode']}, rho {row['rho']}: no observation shows the object in every frame"
    excluded = f", excluding {row['left_out']} without the object" if row["left_out"] else ""
    return (
        f"  {row['mode']}, rho {row['rho']}: TID score {row['tid_score']:.3f}, variance {row['tid_variance']:.1f}, "
        f"over {row['observations']} observations{excluded}"
    )


def run_saliency(flags: Flags) -> list[Row]:
    # These checks precede the slow imports.
    modes, rhos = [parse_choice("mode", mode, MODES) for mode in flags.tid.modes], list(map(parse_rho, flags.tid.rho))
    if not flags.run_dirs:
        raise Refusal("Give at least one run directory or policy.npz.")
    if flags.figure.record and not flags.figure.pictures:
        raise Refusal("--record writes a video of the figure, which --no-pictures disables. Remove one of them.")
    output_directory = flags.figure.out or get_default_directory(flags.run_dirs[0], "saliency")
    printed_runs: set[str] = set()
    figure_errors: list[str] = []

    def print_result(row: Row) -> None:
        if row["run"] not in printed_runs:
            printed_runs.add(row["run"])
            print(f"{row['run']}: {describe_protocol(row)}, step {row['step']:,}")
            if row["attribution"] != "guided":
                print("  Its encoder has no guided backpropagation, so these results use plain gradients.")
        print(_format_result(row), flush=True)

    rows = simgrl_jax.saliency(
        flags.run_dirs,
        modes,
        rhos,
        flags.tid.episodes,
        save_results=True,
        pictures=output_directory if flags.figure.pictures else None,
        picture_step=flags.figure.picture_step,
        film_format=flags.figure.record_format if flags.figure.record else None,
        workers=flags.workers,
        device=flags.device,
        trust_code=flags.trust_code,
        on_result=print_result,
        on_write=lambda path: print(f"Wrote {path}"),
        on_write_error=figure_errors.append,
    )
    if figure_errors:
        raise commands.IncompleteOutputError(figure_errors, rows)
    return rows


if __name__ == "__main__":
    commands.run_command(Flags, run_saliency, "experiments.saliency")
