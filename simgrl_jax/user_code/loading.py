"""Imports the user's modules and extensions."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from simgrl_jax.config.settings import FIELDS
from simgrl_jax.errors import Refusal
from simgrl_jax.user_code.fingerprint import Fingerprint
from simgrl_jax.user_code.script import import_module

# The options of `train` and `sweep` that differ between the commands of one run, or between the runs of one table.
RUN_OPTIONS = {
    *(name for name, field in FIELDS.items() if field.metadata["mutable_on_resume"]),
    *("steps", "seed", "algorithm"),
    *("run_dir", "hosts", "host_index", "coordinator", "json"),
    *("tasks", "algorithms", "seeds", "file", "out", "parallel", "dry_run", "slurm", "sbatch", "wait"),
}


def preserve_working_directory() -> contextlib.AbstractContextManager[None]:
    """For importing the user's modules, whose `os.chdir` would move a relative run directory."""
    return contextlib.chdir(Path.cwd())


def import_user_module(name: str) -> ModuleType:
    with preserve_working_directory():
        return import_module(name)


def load_extension(name: str) -> Callable[..., Any]:
    module_name, _, function_name = name.partition(":")
    try:
        function = getattr(import_user_module(module_name), function_name)
    except (ImportError, AttributeError) as error:
        raise Refusal(
            f"Cannot load extension {name}: {error}. Its module must be in the working directory or on PYTHONPATH."
        ) from None
    if not callable(function):
        raise Refusal(f"extension {name} must be a function that returns an Algorithm.")
    return function


def fingerprint_extension(name: str, values: Mapping[str, Any] | None = None) -> Fingerprint:
    """The fingerprint of the extension `name`, or of the named `values` that it has returned."""
    module_name, _, function_name = name.partition(":")
    values = {function_name: load_extension(name)} if values is None else values
    fingerprint = Fingerprint(module_name, import_user_module(module_name), RUN_OPTIONS)
    with preserve_working_directory():
        for key, value in values.items():
            fingerprint.add(key, value)
    return fingerprint
