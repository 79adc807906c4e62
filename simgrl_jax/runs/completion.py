"""Determines whether a stored run has finished, for `train` and `sweep`. Imports no JAX."""

import functools
import shlex
from typing import Any

from simgrl_jax.config.settings import Settings
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row, read_rows
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.policy_file import read_policy_step
from simgrl_jax.runs.resume import get_value_history


def read_final_evaluation(
    directory: RunDirectory, saved: Row, settings: Settings, overrides: dict[str, Any]
) -> tuple[int, list[Row]] | None:
    """The last step and its rows, if the run's policy has reached `settings.steps` and is evaluated in every mode.

    Raises:
        Refusal: For an evaluation setting in `overrides` that can no longer take effect.
    """
    if (step := read_policy_step(directory.policy) or 0) < settings.steps:
        return None
    rows = [row for row in read_rows(directory.evaluations) if row["step"] == step]
    _check_final_evaluation(directory, saved, settings, overrides, rows)
    return (step, rows) if set(settings.eval_modes) <= {row["mode"] for row in rows} else None


def _check_final_evaluation(
    directory: RunDirectory, saved: dict[str, Any], settings: Settings, overrides: dict[str, Any], final_rows: list[Row]
) -> None:
    """Raises `Refusal` for a setting in `overrides` that can no longer take effect, as no evaluation is repeated.

    Args:
        saved: The run's `config.json`.
        final_rows: The rows of `evaluations.jsonl` at the last step of a run that has no steps left.
    """
    rows = [row for row in final_rows if row["mode"] in settings.eval_modes]
    arguments = f"{shlex.quote(str(directory.path))} --modes {' '.join(row['mode'] for row in rows)}"
    evaluate_hint = f"Run python -m experiments.evaluate {arguments}"

    get_history = functools.partial(get_value_history, saved)
    hints = {}
    if any(row["episodes"] != settings.final_episodes for row in rows):
        hints["final_episodes"] = f"{evaluate_hint} --episodes {settings.final_episodes}"
    if settings.eval_tid and any("tid" not in row for row in rows):
        hints["eval_tid"] = f"Run python -m experiments.saliency {arguments}"
    if rows and settings.record not in ("none", *get_history("record")):
        hints["record"] = f"{evaluate_hint} --record --record-format {settings.record}"

    # These apply during training. A value is accepted if the logs already hold all that it requests.
    is_satisfied = {
        "eval_episodes": settings.eval_episodes in get_history("eval_episodes"),
        "eval_every": settings.eval_every >= settings.steps
        or any(settings.eval_every % interval == 0 for interval in get_history("eval_every")),
        "eval_at_start": not settings.eval_at_start or any(get_history("eval_at_start")),
        "tensorboard": not settings.tensorboard or any(get_history("tensorboard")),
    }
    # A command that adds a mode may describe another schedule, as two sweep files that share their runs do.
    if len(rows) == len(settings.eval_modes):
        hints |= {name: "It applies only during training" for name, value in is_satisfied.items() if not value}

    if lines := [f"  {name} {overrides[name]}: {hint}" for name, hint in hints.items() if name in overrides]:
        header = f"{directory.path} has finished its {settings.steps:,} steps, so these settings would have no effect:"
        raise Refusal("\n".join([header, *lines, "Remove them, raise --steps, or choose another run directory."]))
