"""`Config`: the settings that a user gives, each validated on construction."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simgrl_jax.config.settings import FIELDS
from simgrl_jax.config.values import parse_setting
from simgrl_jax.errors import Refusal

# These are not part of a run, and are not stored.
_LAUNCH_FIELDS = {"run_dir": Path, "hosts": int, "host_index": int, "coordinator": str}


def make_optional_fields(names: Iterable[str]) -> list[tuple[str, Any, Any]]:
    """For `make_dataclass`: the settings with these names, where None selects the default."""
    return [
        (
            name,
            FIELDS[name].type | None,  # type: ignore[operator]
            dataclasses.field(default=None, hash=FIELDS[name].hash),
        )
        for name in names
    ]


def _validate_config(config: Any) -> None:
    for name, value in get_overrides(config).items():
        object.__setattr__(config, name, parse_setting(name, value))
    object.__setattr__(config, "options", config.options or None)
    host_count, host_index, coordinator = config.hosts, config.host_index, config.coordinator
    if host_count is not None and host_count < 1:
        raise Refusal(f"hosts must be at least 1, not {host_count}.")
    if (host_index is None) != (coordinator is None) or (coordinator and host_count is None):
        raise Refusal("To join hosts by flags, give all of hosts, host_index and coordinator.")
    if coordinator and not 0 <= host_index < host_count:
        raise Refusal(f"host_index must be from 0 to {host_count - 1} for {host_count} hosts, not {host_index}.")
    if coordinator and not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise Refusal(f"coordinator must be an address and a port, such as node1:7000, not {coordinator!r}.")


if TYPE_CHECKING:
    Config = Any
else:
    Config = dataclasses.make_dataclass(
        "Config",
        [
            ("task", str),
            *((name, kind | None, None) for name, kind in _LAUNCH_FIELDS.items()),
            *make_optional_fields(name for name in FIELDS if name != "task"),
        ],
        namespace={
            "__doc__": "The arguments of `train`, with a field for each flag. The preset supplies those left as None.",
            "__module__": __name__,
            "__post_init__": _validate_config,
        },
        frozen=True,
        kw_only=True,
    )


def get_overrides(config: Config) -> dict[str, Any]:
    """The settings that `config` gives explicitly."""
    return {name: value for name in FIELDS if (value := getattr(config, name)) is not None}
