"""Declares a setting: its default, help text and valid range."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

MAX_COUNT = 10**9  # keeps every counter within int32
MIN_POSITIVE = math.ulp(0.0)


def define_setting(
    default: Any,
    help_text: str,
    minimum: float = 1,
    maximum: float = MAX_COUNT,
    *,
    mutable_on_resume: bool = False,
    domain_defaults: Mapping[str, Any] | None = None,
    default_text: str | None = None,
) -> Any:
    """A dataclass field for a setting.

    Args:
        default: The value in the `paper` preset, and in a stored run that predates the setting.
        minimum: With `maximum`, the inclusive range of a number.
        mutable_on_resume: Whether the setting has no effect on learning, and so is not part of a run's identity.
        domain_defaults: Replaces `default` for the tasks of these domains.
        default_text: Describes a computed default in `--help`.
    """
    metadata = {
        "help": help_text,
        "minimum": minimum,
        "maximum": maximum,
        "mutable_on_resume": mutable_on_resume,
        "domain_defaults": domain_defaults or {},
        "default_text": default_text,
    }
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)
