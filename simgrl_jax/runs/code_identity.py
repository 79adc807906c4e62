"""The keys of `config.json` that identify the user's code in a run: its extension and its environment."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

from simgrl_jax.config.settings import FIELDS, Settings
from simgrl_jax.config.tasks import Task, convert_environment_errors, resolve_task
from simgrl_jax.file_io import Row, print_warning
from simgrl_jax.runs.resume import describe_fingerprint_changes
from simgrl_jax.user_code.fingerprint import Fingerprint, compute_digest
from simgrl_jax.user_code.loading import (
    RUN_OPTIONS,
    fingerprint_extension,
    import_user_module,
    preserve_working_directory,
)

_SPEC_FIELDS = ("entry_point", "kwargs", "max_episode_steps")


def identify_user_code(settings: Settings, saved: dict[str, Any] | None = None) -> dict[str, Any]:
    """`fingerprints`, `extension_hash` and `environment_hash`, where the run has such code. This imports that code.

    A `saved` run keeps the hashes that it began with, and has none if its release recorded none.
    """
    task, fingerprints = resolve_task(settings.task), {}
    if settings.extension:
        fingerprints["extension"] = fingerprint_extension(settings.extension).get_entries()
    if task.is_user_defined:
        fingerprints["environment"] = _fingerprint_environment(task).get_entries()
    hashes = {f"{kind}_hash": _hash_entries(entries) for kind, entries in fingerprints.items()}
    if saved:
        hashes = {key: saved[key] for key in hashes if key in saved}
    return hashes | {"fingerprints": fingerprints} if fingerprints else {}


def check_environment(record: dict[str, Any], path: Path) -> Row:
    """Warns if the environment differs from the one that the policy in `path` was trained in. This imports its code.

    Returns:
        The keys to add to the policy's results: `changed_environment_hash` if the environment differs, else none.
    """
    task = resolve_task(record["task"])
    if not (task.is_user_defined and (saved := record.get("fingerprints", {}).get("environment"))):
        return {}
    entries = _fingerprint_environment(task).get_entries()
    if not (changes := describe_fingerprint_changes(_omit_seeds(saved), _omit_seeds(entries))):
        return {}
    hint = "The results describe the changed environment, and a report does not count them as the run's."
    print_warning("\n".join([f"{path} was trained in another version of {task.name}:", *changes, hint]))
    return {"changed_environment_hash": _hash_entries(entries)}


def _omit_seeds(entries: dict[str, str]) -> dict[str, str]:
    """Omits values named `seed`, because the seeds of one method must share a hash."""
    return {name: value for name, value in entries.items() if name.rpartition(".")[2].lower() != "seed"}


def _hash_entries(entries: dict[str, str]) -> str:
    return compute_digest(json.dumps(_omit_seeds(entries), sort_keys=True))


def _fingerprint_environment(task: Task) -> Fingerprint:
    module_name, _, name = task.task.rpartition(":")
    with convert_environment_errors(task), preserve_working_directory():
        module = import_user_module(module_name) if module_name else None
        fingerprint = Fingerprint(module_name, module, RUN_OPTIONS)
        if task.family == "factory":
            fingerprint.add(name, getattr(module, name))
        else:
            importlib.import_module("gymnasium")
            fingerprint.entry_points.append(name)
        visited = set()
        while pending := [each for each in fingerprint.entry_points if each not in visited]:
            visited.add(pending[0])
            _add_entry_point(fingerprint, pending[0])
    # Arguments that are parsed when the environment is created are not stored in a variable yet.
    if fingerprint.mentioned_names & {"argv", "parse_args", "parse_known_args"}:
        fingerprint.add("sys.argv", _get_script_flags(sys.argv[1:]))
    return fingerprint


def _add_entry_point(fingerprint: Fingerprint, entry_point: str) -> None:
    """Adds what a Gymnasium id, "module:id" or "module:attribute" names. Any other string adds nothing."""
    module_name, _, name = entry_point.rpartition(":")
    module = fingerprint.import_user_module(module_name) if module_name else None
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    # An id without a version names the latest.
    versions = [spec for spec in registry.values() if name in (spec.id, spec.id.removesuffix(f"-v{spec.version}"))]
    if spec := max(versions, key=lambda spec: spec.version or 0, default=None):
        fields = {field: getattr(spec, field) for field in _SPEC_FIELDS}
        wrappers = [(wrapper.entry_point, wrapper.kwargs) for wrapper in spec.additional_wrappers]
        targets = [fields["entry_point"], *(target for target, _ in wrappers)]
        fingerprint.entry_points += [target for target in targets if isinstance(target, str)]
        if isinstance(spec.entry_point, str):  # Its module may be `__main__` in one process only.
            fields["entry_point"] = spec.entry_point.rpartition(":")[2]
        fingerprint.mentioned_names.update(spec.kwargs)
        fingerprint.add(spec.id, fields | {"additional_wrappers": wrappers})
    elif module and hasattr(module, name):
        fingerprint.add(name, getattr(module, name))


def _get_script_flags(arguments: list[str]) -> dict[str, list[str]]:
    """Each flag in `arguments` that is not a run option, with its values."""
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for argument in arguments:
        if argument.startswith("--"):
            flag, *values = argument.split("=", 1)
            if flag[2:].removeprefix("no-").replace("-", "_") not in {*FIELDS, *RUN_OPTIONS}:
                flags[flag] = values
        else:
            values.append(argument)
    return flags
