"""python -m experiments.evaluate RUN_DIR"""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import tyro

import simgrl_jax
from simgrl_jax import commands
from simgrl_jax.config.modes import DEFAULT_MODES_TEXT, MODES
from simgrl_jax.errors import parse_choice
from simgrl_jax.file_io import Row
from simgrl_jax.runs.formatting import describe_protocol, describe_score
from simgrl_jax.runs.result_files import HASH_PREFIX_LENGTH, get_default_directory
from simgrl_jax.setting_flags import describe_default


@dataclasses.dataclass(frozen=True)
class Flags:
    """Evaluates a trained policy with its run's settings."""

    run_dir: tyro.conf.Positional[Path]
    """A run directory, or a policy.npz."""
    modes: Annotated[tuple[str, ...], describe_default(DEFAULT_MODES_TEXT)] = ()
    """Any of train, color_easy, color_hard, video_easy, video_hard, video_procedural; distracting_ with 0.025, 0.05,
    0.1, 0.15, 0.2, 0.3, 0.4 or 0.5; rotate_, shift_ or rotate_shift_ with easy or hard; and for the robot, test1, test2
    and test3."""
    episodes: int = 30
    """Episodes per mode. 100 episodes cover every video_hard clip."""
    videos: Annotated[Path | None, describe_default("the benchmark's clips")] = None
    """A directory of clips for the video modes, whose names then end in _custom."""
    record: bool = False
    """Write a video of each mode's first episode."""
    record_format: Literal["mp4", "gif"] = "mp4"
    """The format of those videos."""
    out: Annotated[Path | None, describe_default("scores/ in the run directory, or beside the policy file")] = None
    """The directory for scores and videos."""
    workers: int = 0
    """Processes that step and render; 0 is one per core. No score depends on it."""
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The kind of device that runs the policy."""
    trust_code: bool = False
    """Allow importing the policy's extension, and the module that its task names."""
    json: bool = False
    """Print only the scores on standard output, as JSON."""


def run_evaluation(flags: Flags) -> list[Row]:
    modes = [parse_choice("mode", mode, MODES) for mode in flags.modes]  # before the slow imports
    output_directory = flags.out or get_default_directory(flags.run_dir, "scores")
    saved_paths: list[Path] = []
    video_errors: list[str] = []

    rows = simgrl_jax.evaluate(
        flags.run_dir,
        modes,
        flags.episodes,
        videos=flags.videos,
        output_directory=output_directory,
        films=output_directory if flags.record else None,
        film_format=flags.record_format,
        workers=flags.workers,
        device=flags.device,
        trust_code=flags.trust_code,
        on_result=lambda row: print(describe_score(row), flush=True),
        on_write=saved_paths.append,
        on_write_error=video_errors.append,
    )
    print(f"{describe_protocol(rows[0])}, step {rows[0]['step']:,}")
    print(f"The policy's hash, the suffix of its file names, is {rows[0]['policy_hash'][:HASH_PREFIX_LENGTH]}.")
    if len(saved_paths) == len(rows):
        print(f"Every episode's return is in {output_directory}")
    if video_errors:
        raise commands.IncompleteOutputError(video_errors, rows)
    return rows


if __name__ == "__main__":
    commands.run_command(Flags, run_evaluation, "experiments.evaluate")
