"""Classifies a run by its record: the `Protocol` selects its table, and the `Variant` its column."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from simgrl_jax.analysis.run_loader import LoadedRun
from simgrl_jax.config.applicability import find_unread_settings
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.settings import FIELDS, IDENTITY_FIELDS, Settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.file_io import Row
from simgrl_jax.runs.resume import get_value_history

# `overlay` is a path, so the images' hash is compared instead. `options` are compared individually.
_COMPARED_SETTINGS = [name for name in IDENTITY_FIELDS if name not in ("seed", "overlay", "options")]
# The key of each source hash in `config.json`, and the setting that names the code.
_CODE_HASH_SETTINGS = {"extension_hash": "extension", "environment_hash": "task"}


class Protocol(NamedTuple):
    is_imported: bool
    preset: str
    steps: int
    frame_size: int
    action_repeat: int  # 0 if it is the preset's default for the task


class Variant(NamedTuple):
    algorithm: str
    overrides: tuple[tuple[str, Any], ...]  # relative to the preset's defaults, which may depend on the task
    options: tuple[tuple[str, str], ...]  # the extension's, with values as JSON
    overlay: tuple[str, str] | None  # the source's name and hash
    code_versions: tuple[str, ...] = ()  # of the extension and the environment, if runs differ in them


def classify_run(record: Row) -> tuple[Protocol, Variant]:
    defaults = _resolve_default_settings(record["task"], record["algorithm"], record["preset"], record["steps"])
    settings = _get_compared_settings(record)
    overrides = {name: value for name, value in settings.items() if value != getattr(defaults, name)}
    overrides.pop("frame_size", None)
    action_repeat = int(overrides.pop("action_repeat", 0))
    protocol = Protocol("imported" in record, defaults.preset, defaults.steps, int(record["frame_size"]), action_repeat)
    return protocol, Variant(defaults.algorithm, tuple(overrides.items()), _get_options(record), _get_overlay(record))


def find_code_versions(records: Sequence[Row]) -> list[tuple[str, ...]]:
    """For each record, the versions of its extension and its environment, if their source differs among `records`."""
    histories = defaultdict(set)
    for record in records:
        for key, setting in _CODE_HASH_SETTINGS.items():
            histories[key, record[setting]].add(get_value_history(record, key))
    return [
        tuple(
            _format_code_version(record, key)
            for key, setting in _CODE_HASH_SETTINGS.items()
            if len(histories[key, record[setting]]) > 1
        )
        for record in records
    ]


def find_differing_settings(runs: Sequence[LoadedRun]) -> dict[tuple[str, str], list[str]]:
    """For each task and algorithm, the settings in which its runs differ."""
    values: dict[tuple[str, str], dict[str, set[Any]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        record = run.record
        compared = _get_compared_settings(record)
        compared |= {"options": _get_options(record), "overlay images": _get_overlay(record)}
        if run.earlier_budgets:  # An extended run is also in the tables of its earlier budgets.
            del compared["steps"], compared["replay_capacity"]
        compared |= {key: get_value_history(record, key) for key in _CODE_HASH_SETTINGS}
        for name, value in compared.items():
            values[record["task"], record["algorithm"]][name].add(value)
    return {key: [name for name, distinct in settings.items() if len(distinct) > 1] for key, settings in values.items()}


@functools.cache
def _resolve_default_settings(task: str, algorithm: str, preset: str, steps: int) -> Settings:
    return resolve_settings(Config(task=task, algorithm=algorithm, preset=preset, steps=steps, eval_modes=()), preset)


def _get_compared_settings(record: Row) -> dict[str, Any]:
    """Omits the settings that the algorithm does not read, which a stored run may have recorded."""
    unread = find_unread_settings(Settings(**{name: record[name] for name in FIELDS}))
    return {name: record[name] for name in _COMPARED_SETTINGS if name not in unread}


def _get_options(record: Row) -> tuple[tuple[str, str], ...]:
    """JSON is hashable, and unambiguous for a string that contains a separator or looks like a number."""
    options = dict(record["options"])
    return tuple((name, json.dumps(options[name], ensure_ascii=False)) for name in sorted(options))


def _get_overlay(record: Row) -> tuple[str, str] | None:
    source = record["overlay_source"]
    return None if source == "no_overlay" else (source, record["data_hashes"]["overlay"])


def _format_code_version(record: Row, key: str) -> str:
    """Such as "extension_hash=1a2b3c4d". A run that was resumed after an edit has each of its hashes."""
    return f"{key}={'+'.join(str(digest or 'unknown')[:8] for digest in get_value_history(record, key))}"
