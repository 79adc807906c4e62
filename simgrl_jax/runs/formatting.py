"""Formats a run's header, protocol and scores as text."""

import datetime
import textwrap
from typing import Any

from simgrl_jax.config.algorithms import INTERPRETATIONS
from simgrl_jax.config.applicability import find_unread_settings
from simgrl_jax.config.options import format_options
from simgrl_jax.config.settings import FIELDS, Settings
from simgrl_jax.file_io import Row

_HEADER_SETTINGS = ("task", "algorithm", "preset", "seed", "steps", "overlay")


def format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def describe_score(row: Row) -> str:
    coverage = f", on {row['clips_seen']} of {row['clips']} clips" if row["clips"] else ""
    episodes = f"{row['episodes']} episode{'s' if row['episodes'] > 1 else ''}"
    success = f", success rate {row['success_rate']:.0%}" if "success_rate" in row else ""
    return f"{row['mode']}: {row['mean']:.1f} +- {row['std']:.1f} over {episodes}{coverage}{success}"


def describe_protocol(record: dict[str, Any]) -> str:
    """The algorithm, task and settings that determine whether two scores are comparable."""
    name = record.get("algorithm_name", record["algorithm"])
    name += " (an interpretation)" if name.partition("+")[0] in INTERPRETATIONS else ""
    return (
        f"{name} on {record['task']}, seed {record['seed']}: preset {record['preset']}, overlay "
        f"{record['overlay_source']}, {record['frame_size']} px, action repeat {record['action_repeat']}"
    )


def format_run_header(record: dict[str, Any], path: object) -> str:
    def format_value(value: Any) -> str:
        value = format_options(value) if isinstance(value, dict) else value
        return ",".join(value) if isinstance(value, tuple | list) else str(value)

    # An extension may read any setting, but other algorithms' defaults would only clutter the header.
    unread = find_unread_settings(Settings(**{name: record[name] for name in FIELDS if name != "extension"}))
    omitted = {*_HEADER_SETTINGS, *(unread - record["overrides"].keys())}
    settings = " ".join(f"{name}={format_value(record[name])}" for name in FIELDS if name not in omitted)
    hosts = f" on {record['host_count']} hosts" if record["host_count"] > 1 else ""
    lines = {
        "protocol": "a replication of the paper's"
        if record["replication"]
        else "not the paper's, so not a replication",
        "budget": f"{record['steps']:,} agent steps ({record['steps'] * record['action_repeat']:,} simulator steps)",
        "device": f"{record['device_count']} x {record['device_kind']}{hosts}",
        "renderer": "{backend}, {name}, on {device}".format(**record["renderer_found"]),
        "directory": str(path),
        "settings": textwrap.fill(settings, 105).replace("\n", "\n" + 13 * " "),
    }
    return "\n".join([describe_protocol(record), *(f"  {name:<11}{text}" for name, text in lines.items())])
