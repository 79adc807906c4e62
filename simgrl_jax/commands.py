"""The commands' shared entry point: flag parsing, `--json` output, and exit statuses."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import tyro

from simgrl_jax.config.values import parse_count
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.file_io import expand_path

Flags = TypeVar("Flags")

# By type, the metavar and the parser. A shell leaves `~` unexpanded in `--out=~/scores`.
_PARSERS: dict[Any, tuple[str, Callable[[str], Any]]] = {int: ("N", parse_count), Path: ("PATH", expand_path)}

_registry = tyro.constructors.ConstructorRegistry()


@_registry.primitive_rule
def _get_primitive_spec(
    info: tyro.constructors.PrimitiveTypeInfo,
) -> tyro.constructors.PrimitiveConstructorSpec[Any] | None:
    if info.type not in _PARSERS:
        return None
    metavar, parse = _PARSERS[info.type]
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda arguments: parse(arguments[0]),
        is_instance=lambda value: isinstance(value, info.type),
        str_from_instance=lambda value: [str(value)],
    )


class IncompleteOutputError(Stop):
    """A command has its `result`, which `--json` still prints, but could not write all requested files."""

    def __init__(self, messages: list[str], result: Any) -> None:
        super().__init__(" ".join([*messages, "Set --out to a writable directory with free space."]))
        self.result = result


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Also redirects file descriptor 1, to which native libraries such as Gloo write."""
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def run_command(flags_type: type[Flags], command: Callable[[Flags], Any], prog: str) -> Any:
    """Calls `command` with the parsed flags. With `--json`, only its return value is written to standard output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for paths that are not UTF-8
    try:
        flags = tyro.cli(flags_type, prog=f"python -m {prog}", registry=_registry, config=(tyro.conf.DisallowNone,))
        del sys.argv[1:]  # A user's module that calls `parse_args` at import would reject the command's flags.
        as_json = getattr(flags, "json", False)
        with _redirect_stdout_to_stderr() if as_json else contextlib.nullcontext():
            result = command(flags)
    except (Refusal, Stop, OSError) as error:
        if isinstance(error, IncompleteOutputError) and as_json:
            print(json.dumps(error.result, default=str))
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    if as_json:
        print(json.dumps(result, default=str))
    return result
