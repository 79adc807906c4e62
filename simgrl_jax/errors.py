"""The two errors that commands report as a message, without a traceback."""

import difflib
from collections.abc import Collection


class Refusal(ValueError):
    """A request is rejected before any file has changed. The message names the invalid value and gives a hint."""


class Stop(RuntimeError):
    """A run failed after it started. The last valid checkpoint is kept."""


def make_unknown_name_error(kind: str, name: str, valid_names: Collection[str]) -> Refusal:
    """The error for a `name` that is not in `valid_names`. It suggests the nearest ones."""
    matches = difflib.get_close_matches(name, valid_names, n=3)
    hint = f"Did you mean {' or '.join(matches)}?" if matches else f"Choose from: {', '.join(valid_names)}."
    return Refusal(f"Unknown {kind} {name!r}. {hint}")


def parse_choice(kind: str, name: str, valid_names: Collection[str]) -> str:
    """Returns the member of `valid_names` that matches `name`, ignoring case and treating '-' as '_'."""
    normalized = name.strip().lower().replace("-", "_")
    if normalized not in valid_names:
        raise make_unknown_name_error(kind, normalized, valid_names)
    return normalized
