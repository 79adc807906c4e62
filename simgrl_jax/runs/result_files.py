"""The output paths of `evaluate` and `saliency`. A name contains the policy's hash, so policies cannot collide."""

from collections.abc import Callable
from pathlib import Path

from simgrl_jax.file_io import Row, print_warning, report_write_error, write_json

HASH_PREFIX_LENGTH = 12


def get_default_directory(policy_path: Path, name: str) -> Path:
    """The directory `name` in a run directory, or `<stem>-<name>` beside a policy file."""
    return policy_path / name if policy_path.is_dir() else Path(f"{policy_path.with_suffix('')}-{name}")


def get_result_file_name(row: Row) -> str:
    """The name of the JSON file of a score or a TID result."""
    rho = f"-rho{row['rho']}" if "rho" in row else ""
    return _format_stem(row, f"{rho}-step{row['step']}-episodes{row['episodes']}") + ".json"


def get_video_file_name(row: Row, video_format: str) -> str:
    """The name of the video of a score's first episode, which is the same for any number of episodes."""
    return _format_stem(row, f"-step{row['step']}") + f".{video_format}"


def format_environment_suffix(row: Row) -> str:
    """Distinguishes the files of a changed environment from those of the environment that the run trained in."""
    return f"-environment{row['changed_environment_hash'][:8]}" if "changed_environment_hash" in row else ""


def _format_stem(row: Row, details: str) -> str:
    clips = f"-{row['clips_hash'][:8]}" if row["mode"].endswith("_custom") else ""
    return f"{row['mode']}{clips}{format_environment_suffix(row)}{details}-{row['policy_hash'][:HASH_PREFIX_LENGTH]}"


def write_result(directory: Path, row: Row, on_write: Callable[[Path], None], hint: str = "") -> None:
    """Writes a score or a TID result. A failure is only a warning, because the run directory may be read-only."""
    path = directory / get_result_file_name(row)
    with report_write_error(path, lambda message: print_warning(message + hint)):
        write_json(path, row)
        on_write(path)
