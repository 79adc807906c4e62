"""Maps stored array names and earlier formats to the current ones. Every reader of a run directory goes through it.

Format 2 adds `options` and `policy_fingerprint` to a record, and `metric_names` to a manifest. Files are migrated in
memory, so reading never modifies a run, and one directory may hold files of both formats. Imports no JAX.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simgrl_jax.config.settings import FIELDS, Settings
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row

FORMAT_VERSION = 2

# A checkpoint names each array by its field path. Renaming a field requires an entry here, from the current path to
# the stored one. The first matching prefix applies.
_STORED_PATHS = {
    "state.metric_accumulator": "learning.tally",
    "state.update_count": "learning.updates",
    "state": "learning",
    "replay.current_frame_numbers": "replay.current",
    "replay.oldest_step": "replay.oldest_tick",
    "replay.step_count": "replay.tick_count",
}
_CURRENT_PATHS = {stored: current for current, stored in _STORED_PATHS.items()}

# The columns of the metric accumulator, which were the same for every algorithm.
_FORMAT_1_METRIC_NAMES = (
    *("critic_loss", "target_q", "actor_loss", "temperature_loss"),
    *("temperature", "entropy", "auxiliary_loss"),
)


def convert_to_stored_names(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {_replace_prefix(name, _STORED_PATHS): array for name, array in arrays.items()}


def convert_to_current_names(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {_replace_prefix(name, _CURRENT_PATHS): array for name, array in arrays.items()}


def _replace_prefix(name: str, replacements: Mapping[str, str]) -> str:
    prefix = next((prefix for prefix in replacements if f"{name}.".startswith(f"{prefix}.")), None)
    return name if prefix is None else replacements[prefix] + name.removeprefix(prefix)


def migrate_manifest(manifest: Row) -> Row:
    """A checkpoint's `manifest.json` in the current format."""
    return {"metric_names": list(_FORMAT_1_METRIC_NAMES)} | manifest


def migrate_record(record: Row, source: Path) -> Row:
    """The record of `config.json` or `policy.npz` in the current format. A newer setting gets its field default."""
    settings = read_stored_settings(record, source)
    defaults = json.loads(json.dumps(dataclasses.asdict(settings)))
    return defaults | {"algorithm_name": settings.algorithm, "host_count": 1} | record


def read_stored_settings(record: Row, source: Path) -> Settings:
    if record.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise Refusal(
            f"{source} has format version {record.get('format_version')!r}, and this release reads 1 to "
            f"{FORMAT_VERSION}. If simgrl_jax wrote it, upgrade simgrl_jax."
        )
    settings = Settings(**{name: record[name] for name in FIELDS.keys() & record.keys()})
    return dataclasses.replace(settings, eval_modes=tuple(settings.eval_modes))
