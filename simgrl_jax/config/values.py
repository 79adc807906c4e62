"""Parses and validates the value of one setting."""

import decimal
import numbers
import os
import re
import typing
from typing import Any, Literal

from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.modes import MODES
from simgrl_jax.config.options import parse_options
from simgrl_jax.config.presets import PRESETS
from simgrl_jax.config.settings import FIELDS
from simgrl_jax.config.tasks import get_function_path, resolve_task
from simgrl_jax.data.catalog import OVERLAY_SETS
from simgrl_jax.errors import Refusal, parse_choice

NAMED_OVERLAYS = ("procedural", *OVERLAY_SETS)


def parse_count(text: str) -> int:
    """Parses an integer in any of these forms: 500000, 500_000, 500,000, 5e5, 500k or 0.5M."""
    digits = re.sub(r"(?<=\d)[,_](?=\d{3}(\D|$))", "", text.strip().lower()) if text.strip()[-1:].isdigit() else text
    match = re.fullmatch(r"(-?\d*\.?\d+(?:e\d{1,2})?)([km]?)", digits.strip().lower())
    # 500.000 is 500 or 500,000, depending on the locale.
    if match and not re.fullmatch(r"\d+\.\d{3}", digits):
        value = decimal.Decimal(match[1]) * {"": 1, "k": 1000, "m": 1_000_000}[match[2]]
        if value == int(value):
            return int(value)
    raise Refusal(f"{text!r} is not an integer. Write one like 1500, 1.5k or 2M.")


def parse_setting(name: str, value: Any) -> Any:
    """Returns the canonical form of a setting's value. Raises `Refusal` if it is invalid."""
    value_type = FIELDS[name].type
    match name:
        case "task":
            return resolve_task(value).name
        case "algorithm":
            return parse_choice(name, str(value), ALGORITHMS)
        case "preset":
            return parse_choice(name, str(value), PRESETS)
        case "overlay":
            text = os.fspath(value)
            return normalized if (normalized := text.lower().replace("-", "_")) in NAMED_OVERLAYS else text
        case "extension":
            return _parse_extension(value)
        case "options":
            return parse_options(value)
        case "eval_modes":
            modes = [value] if isinstance(value, str) else value
            return tuple(dict.fromkeys(parse_choice("mode", mode, MODES) for mode in modes))
    if typing.get_origin(value_type) is Literal:
        return parse_choice(name, str(value), typing.get_args(value_type))
    if value_type is str:
        return os.fspath(value)
    if value_type is bool:
        if not isinstance(value, bool):
            raise Refusal(f"{name} must be True or False, not {value!r}.")
        return value
    return _parse_number(name, value)


def _parse_extension(value: Any) -> str:
    text = get_function_path(value, "extension") if callable(value) else str(value).strip()
    if not re.fullmatch(r"(\w+(\.\w+)*(?<!\.py):\w+)?", text) or re.search(r"\b\d", text):
        raise Refusal(f"extension must be module:function, such as ideas:cutout for ideas.py, not {value!r}.")
    return text


def _parse_number(name: str, value: Any) -> int | float:
    is_integer = FIELDS[name].type is int
    minimum, maximum = FIELDS[name].metadata["minimum"], FIELDS[name].metadata["maximum"]
    number: Any = parse_count(value) if is_integer and isinstance(value, str) else value
    if not isinstance(number, numbers.Real) or not minimum <= number <= maximum or (is_integer and number % 1):
        kind = "an integer" if is_integer else "a number"
        lower_bound = "above 0" if 0 < minimum < 1 else f"at least {minimum}"
        raise Refusal(f"{name} must be {kind}, {lower_bound} and at most {maximum:,}, not {value}.")
    return int(number) if is_integer else float(number)  # type: ignore[call-overload]
