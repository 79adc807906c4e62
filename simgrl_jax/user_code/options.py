"""Converts an extension's options to the types that its signature declares."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

from simgrl_jax.config.user_config import Config
from simgrl_jax.config.values import parse_count
from simgrl_jax.errors import Refusal, make_unknown_name_error
from simgrl_jax.user_code.loading import load_extension

_SUPPORTED_TYPES = "bool, int, float, str, a Literal, tuple[T, ...] or T | None"


def resolve_options(config: Config) -> Config:
    """`config` with its options in canonical form, as `config.json` stores them. This imports the extension."""
    if not config.extension:
        return config
    options = convert_options(config.extension, config.options or {})
    stored = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return dataclasses.replace(config, options=stored or None)


def convert_options(extension: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `extension`. Raises `Refusal` for an unknown, missing or invalid option."""
    function = load_extension(extension)
    parameters = {
        parameter.name: parameter
        for parameter in list(inspect.signature(function).parameters.values())[2:]
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    }
    if unknown := [name for name in options if name not in parameters]:
        if parameters:
            raise make_unknown_name_error(f"option of {extension}:", unknown[0], parameters)
        raise Refusal(f"Unknown option {unknown[0]!r}: {extension} declares no named parameters after its first two.")
    if missing := [name for name, each in parameters.items() if each.default is each.empty and name not in options]:
        raise Refusal(f"The option {missing[0]} of {extension} has no default. Pass --options {missing[0]}=VALUE.")
    converted = {}
    for name, value in options.items():
        option_type = _get_option_type(function, parameters[name])
        type_name = option_type.__name__ if isinstance(option_type, type) else str(option_type).removeprefix("typing.")
        try:
            converted[name] = _convert_value(value, option_type)
        except ValueError:
            raise Refusal(f"The option {name} of {extension} must be {type_name}, not {value!r}.") from None
        except TypeError:
            raise Refusal(f"Annotate the option {name} of {extension} as {_SUPPORTED_TYPES}.") from None
    return converted


def _get_option_type(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """The annotation, or else the type of the default."""
    if parameter.annotation is parameter.empty:
        return type(parameter.default) if parameter.default is not None else parameter.empty
    # Only this annotation is evaluated: others may name types that are imported under TYPE_CHECKING.
    holder = types.SimpleNamespace(__annotations__={"option": parameter.annotation})
    return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["option"]


def _convert_value(value: Any, option_type: Any) -> Any:
    """Raises `ValueError` for an invalid `value`, and `TypeError` for an unsupported `option_type`."""
    origin, arguments = typing.get_origin(option_type), typing.get_args(option_type)
    text = str(value).strip().lower()
    if origin in (typing.Union, types.UnionType):
        for member in sorted(arguments, key=lambda member: member is str):  # Any word is a valid str.
            with contextlib.suppress(ValueError):
                return _convert_value(value, member)
    elif origin is Literal:
        for member in arguments:
            with contextlib.suppress(ValueError):
                if _convert_value(value, type(member)) == member:
                    return member
    elif origin is tuple and arguments[-1] is ...:
        items = (value.split(",") if text else []) if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_convert_value(item, arguments[0]) for item in items)
    elif option_type is types.NoneType:
        if text == "none":
            return None
    elif option_type is bool:
        if text in ("true", "false"):
            return text == "true"
    elif option_type is int:
        return parse_count(value if isinstance(value, str) else text.removesuffix(".0"))
    elif option_type is float:
        if isinstance(value, str | numbers.Real) and math.isfinite(number := float(text)):
            return number
    elif option_type is str:
        if isinstance(value, str):
            return value
    else:
        raise TypeError(option_type)
    raise ValueError(value)
