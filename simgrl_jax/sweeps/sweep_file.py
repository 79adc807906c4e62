"""Reads a TOML sweep file, and validates its tables of axes and settings. No JAX."""

import os
import re
import tomllib
import typing
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from simgrl_jax.config.options import parse_options
from simgrl_jax.config.settings import FIELDS
from simgrl_jax.config.user_config import Config
from simgrl_jax.errors import Refusal, parse_choice
from simgrl_jax.sweeps.sbatch_options import parse_sbatch_options

Table = dict[str, Any]

AXES = {"tasks": "task", "algorithms": "algorithm", "seeds": "seed"}  # each list, and the setting that it varies
SETTING_NAMES = tuple(name for name in FIELDS if name not in AXES.values())
MAX_RUN_COUNT = 10_000


def read_sweep_file(path: Path) -> Table:
    """The top-level table in canonical form. It always has the keys `groups` and `sbatch`."""
    try:
        return _parse_top_level(tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise Refusal(f"Cannot read the sweep file {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{path} is not valid TOML: {error}.") from None
    except Refusal as error:
        raise Refusal(f"In {path}: {error}") from None


def parse_table(table: Table) -> Table:
    """`table` with its axes and settings in canonical form. Empty `options` are omitted."""
    parsed = dict(table)
    for key, value in table.items():
        if key in AXES:
            if not 0 < len(values := convert_to_list(value)) <= MAX_RUN_COUNT:
                raise Refusal(f"{key} must list from 1 to {MAX_RUN_COUNT:,} values, not {len(values):,}.")
            parsed[key] = list(dict.fromkeys(_parse_setting(AXES[key], each) for each in values))
        elif key in SETTING_NAMES:
            parsed[key] = _parse_setting(key, value)
    return {key: value for key, value in parsed.items() if key != "options" or value}


def convert_to_list(value: Any) -> list[Any]:
    """A scalar becomes a list of one item."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else [value]


def _parse_top_level(table: Table) -> Table:
    table = _normalize_keys(table, (*AXES, *SETTING_NAMES, "out", "parallel", "groups", "sbatch"))
    groups, sbatch_table = table.get("groups", []), table.get("sbatch", {})
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise Refusal("groups must be an array of tables. Begin each group with the line [[groups]].")
    if not isinstance(sbatch_table, dict):
        raise Refusal("sbatch must be a table. Put the Slurm options under the line [sbatch].")
    if not isinstance(table.get("out", ""), str):
        raise Refusal(f"out must be a quoted string, not {table['out']!r}.")
    for key in sbatch_table:
        if key.replace("-", "_") in (*AXES, *SETTING_NAMES):
            raise Refusal(f"{key} is under [sbatch], which holds only Slurm options. Move it above that line.")
    return parse_table(table) | {
        "groups": [_parse_group(group) for group in groups],
        "sbatch": parse_sbatch_options(sbatch_table.items()),
    }


def _normalize_keys(table: Table, valid_keys: Collection[str]) -> Table:
    normalized: Table = {}
    for key, value in table.items():
        if (name := parse_choice("key", key, valid_keys)) in normalized:
            raise Refusal(f"{name} is given twice.")
        normalized[name] = value
    return normalized


def _parse_group(table: Table) -> Table:
    group = _normalize_keys(table, (*AXES, *SETTING_NAMES, "name"))
    if "name" in group and not (isinstance(name := group["name"], str) and re.fullmatch(r"\w[\w.=+-]{0,99}", name)):
        raise Refusal(f"A group's name is a directory name, so use only letters, digits and _ . = + -, not {name!r}.")
    return parse_table(group)


def _parse_setting(name: str, value: Any) -> Any:
    """TOML allows a value of any type, so this repeats the type checks of the command-line parser."""
    if name == "options":
        return parse_options(value)
    field_type = FIELDS[name].type
    if typing.get_origin(field_type) is tuple:
        value = convert_to_list(value)
        if not all(isinstance(each, str) for each in value):
            raise Refusal(f"{name} must be a list of quoted strings, not {value!r}.")
    elif isinstance(value, list | dict):
        raise Refusal(f"{name} takes one value, not {value!r}. To compare several, make a named group for each.")
    elif field_type is str and not (
        isinstance(value, str | os.PathLike) or (name in ("task", "extension") and callable(value))
    ):
        raise Refusal(f"{name} must be a quoted string, not {value!r}.")
    elif (field_type in (int, float) and isinstance(value, bool)) or (field_type is float and isinstance(value, str)):
        raise Refusal(f"{name} must be a number without quotes, not {value!r}.")
    return getattr(Config(**{"task": FIELDS["task"].default, name: value}), name)
