"""Parses and formats the options that a user passes to `sbatch`."""

import re
import shlex
from collections.abc import Iterable
from typing import Any

from simgrl_jax.errors import Refusal

# By long name, with '_' for '-'. An option that takes no value maps to True.
SbatchOptions = dict[str, str | bool]

# The sweep submits each job as one task, and relies on these options to find its output and its exit.
_RESERVED_OPTIONS = ("array", "chdir", "error", "job_name", "nodes", "output", "signal", "wait", "wrap")


def parse_sbatch_words(words: Iterable[str]) -> SbatchOptions:
    """Each word is `name=value` or `name`."""
    split_words = (word.partition("=") for word in words)
    return parse_sbatch_options((name, value if separator else True) for name, separator, value in split_words)


def parse_sbatch_options(pairs: Iterable[tuple[str, Any]]) -> SbatchOptions:
    options: SbatchOptions = {}
    for key, value in pairs:
        name = key.lower().replace("-", "_").lstrip("_")
        if not re.fullmatch(r"[a-z][a-z_]+", name):
            raise Refusal(f"{key!r} is not the long name of an sbatch option, such as partition=gpu.")
        if name in _RESERVED_OPTIONS or name.startswith(("ntasks", "no_requeue")):
            raise Refusal(f"The sweep sets the sbatch option {key} itself. Remove it.")
        # A line break would end the #SBATCH comment, and the shell would execute the text after it.
        if value is False or isinstance(value, list | dict) or not str(value).isprintable():
            raise Refusal(f"The sbatch option {key} must be a single-line string, a number or true, not {value!r}.")
        options[name] = value is True or str(value)
    return options


def format_sbatch_flags(options: SbatchOptions) -> str:
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return shlex.join(flag if value is True else f"{flag}={value}" for flag, value in flags.items())
