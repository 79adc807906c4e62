"""Matches stored results to a run's policy, and reconstructs a run's record before later changes."""

from collections.abc import Iterator
from pathlib import Path

from simgrl_jax.config.identity import is_replication
from simgrl_jax.data.catalog import DATA_SETS
from simgrl_jax.file_io import Row
from simgrl_jax.runs.migrations import read_stored_settings
from simgrl_jax.runs.resume import get_value_history

# Results without a `policy_hash` have only these keys to identify their run.
_RUN_KEYS = ("task", "algorithm", "preset", "overlay_source", "seed", "frame_size", "action_repeat", "render_quality")


def is_foreign_result(row: Row, record: Row, policy_hashes: dict[int, str]) -> bool:
    """Whether a score or TID result was measured on a policy or in an environment that is not this run's.

    Args:
        record: The run's `config.json`.
        policy_hashes: The hashes of the run's policies by step, where they are known.
    """
    if "changed_environment_hash" in row:
        return True
    if "policy_hash" in row and row["step"] in policy_hashes:
        return row["policy_hash"] != policy_hashes[row["step"]]
    expected = record | {"algorithm": record["algorithm_name"]}
    if len(get_value_history(record, "overlay")) > 1:  # Moving the overlay directory renames the source.
        del expected["overlay_source"]
    return any(row[key] != expected[key] for key in _RUN_KEYS if key in row and key in expected)


def get_earlier_budget_records(record: Row) -> Iterator[Row]:
    """The record as it was before each extension of `steps`, newest first."""
    changes = list(record.get("changes", ()))
    while changes:
        changed = changes.pop()["changed"]
        record = record | {key: old for key, (old, _) in changed.items()} | {"changes": list(changes)}
        if "steps" in changed:
            yield record | {"replication": _is_recorded_replication(record)}


def _is_recorded_replication(record: Row) -> bool:
    """Computes `replication` again, because it depends on `steps` and `changes` omits it."""
    has_all_images = record["overlay_source"] == "no_overlay" or (
        record.get("overlay_image_count") == DATA_SETS["places365"].count
    )
    return has_all_images and is_replication(read_stored_settings(record, Path("config.json")))
