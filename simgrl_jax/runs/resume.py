"""Validates that a command may resume a stored run, and reads the changes that earlier resumes recorded."""

import json
from pathlib import Path
from typing import Any

from simgrl_jax.config.settings import FIELDS, IDENTITY_FIELDS
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row

_MAX_LISTED_CHANGES = 10


def validate_resume_changes(saved: Row, new: Row, path: Path) -> dict[str, list[Any]]:
    """Returns `{setting: [old, new]}` for two records. Raises `Refusal` for a change of the run's identity."""
    new = json.loads(json.dumps(new))
    changes = {name: [saved[name], new[name]] for name in FIELDS if saved[name] != new[name]}
    growable = {"steps"}
    # Until a replay buffer is full, its capacity has had no effect.
    if "steps" in changes and saved["replay_capacity"] >= saved["steps"]:
        growable.add("replay_capacity")
    # `overlay` is a path that may move, so the images' hash is compared instead.
    forbidden = {
        name: (old, now)
        for name, (old, now) in changes.items()
        if name in IDENTITY_FIELDS and name != "overlay" and not (name in growable and now > old)
    }

    def describe_data(record: Row, name: str) -> str:
        source = f"{record['overlay']}, " if name == "overlay" else ""
        return f"{source}hash {record['data_hashes'][name][:12]}"

    for name, digest in new["data_hashes"].items():
        if saved["data_hashes"].get(name, digest) != digest:
            forbidden[name] = describe_data(saved, name), describe_data(new, name)
    if forbidden:
        lines = [f"  {name}: was {old}, now {now}" for name, (old, now) in forbidden.items()]
        hint = "Pass the old values to resume it, or another --run-dir to start a new run."
        raise Refusal("\n".join([f"{path} holds a run with other settings or data:", *lines, hint]))
    _check_fingerprints(saved.get("fingerprints", {}), new.get("fingerprints", {}), path)
    return changes


def get_value_history(record: Row, key: str) -> tuple[Any, ...]:
    """The values that `key` has had during the run, oldest first. None represents a value that was not recorded."""
    earlier = [change["changed"][key][0] for change in record.get("changes", ()) if key in change["changed"]]
    return tuple(dict.fromkeys([*earlier, record.get(key)]))


def describe_fingerprint_changes(saved: dict[str, str], new: dict[str, str]) -> list[str]:
    """An indented line for each function or value that differs, up to `_MAX_LISTED_CHANGES`."""
    lines = [
        f"  {name}: was {saved.get(name, 'not used')}, now {new.get(name, 'not used')}"
        for name in saved | new
        if saved.get(name) != new.get(name)
    ]
    return [*lines[:_MAX_LISTED_CHANGES], "  ..."] if len(lines) > _MAX_LISTED_CHANGES else lines


def _check_fingerprints(saved: dict[str, dict[str, str]], new: dict[str, dict[str, str]], path: Path) -> None:
    """Raises `Refusal` if the extension or the environment has changed, naming the functions and values that differ."""
    for kind in sorted(saved.keys() & new.keys()):
        if lines := describe_fingerprint_changes(saved[kind], new[kind]):
            hint = (
                f"Restore the {kind} to resume the run, or choose another run directory to start a new one. If the "
                'change cannot affect results, delete the key "fingerprints" from the run\'s config.json.'
            )
            raise Refusal("\n".join([f"{path} holds a run with another version of its {kind}:", *lines, hint]))
