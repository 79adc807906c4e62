"""Expands a sweep's flags and groups into a `Config` for each task, algorithm and seed. No JAX."""

import dataclasses
import itertools
import math
from typing import Any

from simgrl_jax.config.applicability import find_unread_settings, make_unread_setting_error
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.user_config import Config, get_overrides
from simgrl_jax.errors import Refusal
from simgrl_jax.sweeps.sweep_file import AXES, MAX_RUN_COUNT, SETTING_NAMES, Table


def expand_grid(flags: Table, file_table: Table) -> list[tuple[str, Config]]:
    """Each run's group name and config.

    `flags` override a group, and a group overrides the top level of `file_table`; `options` merge key by key. An axis
    in `flags` replaces the top-level axis, and filters a group's own.
    """
    runs: list[tuple[str, Config]] = []
    for group in file_table.get("groups") or [{}]:
        values = {"algorithms": [None], "seeds": [0]} | file_table | group | flags
        values["options"] = file_table.get("options", {}) | group.get("options", {}) | flags.get("options", {})
        if "tasks" not in values:
            raise Refusal("No task is given. Pass --tasks, or a sweep file that lists tasks.")
        axes = [[value for value in values[axis] if value in group.get(axis, [value])] for axis in AXES]
        if len(runs) + math.prod(map(len, axes)) > MAX_RUN_COUNT:
            raise Refusal(f"The sweep has more than {MAX_RUN_COUNT:,} runs. Split it into several sweeps.")
        settings = _select_settings(values)
        runs += [
            (group.get("name", ""), Config(**dict(zip(AXES.values(), point, strict=True)), **settings))
            for point in itertools.product(*axes)
        ]
    for axis, name in AXES.items():
        used = {getattr(config, name) for _, config in runs}
        if unused := [value for value in flags.get(axis, ()) if value not in used]:
            raise Refusal(f"With these flags, no group of the sweep file has a run with the {name} {unused[0]}.")
    if len({config.device or "auto" for _, config in runs}) > 1:
        raise Refusal("The groups differ in device. Use a separate sweep for each device type.")
    _check_settings_are_read(flags, [Settings(**get_overrides(config)) for _, config in runs])
    _check_file_settings_are_read(flags, file_table)
    runs = [(name, _remove_unread_settings(config)) for name, config in runs]
    # Ordered by seed, so that an interrupted sweep has a result in every cell of its table.
    return sorted(runs, key=lambda run: run[1].seed)


def _select_settings(table: Table) -> dict[str, Any]:
    return {name: table[name] for name in SETTING_NAMES if name in table}


def _remove_unread_settings(config: Config) -> Config:
    return dataclasses.replace(config, **dict.fromkeys(find_unread_settings(Settings(**get_overrides(config)))))


def _check_settings_are_read(table: Table, variants: list[Settings]) -> None:
    """Raises `Refusal` for a setting in `table` that none of `variants` reads."""
    if unread := set(table).intersection(*map(find_unread_settings, variants)):
        algorithm_names = (dataclasses.replace(variant, options={}).algorithm_name for variant in variants)
        raise make_unread_setting_error(min(unread), algorithm_names)


def _check_file_settings_are_read(flags: Table, file_table: Table) -> None:
    """Also counts the runs that the file has without `flags`, so that flags can select any subset of a valid file."""
    all_variants = []
    for group in file_table.get("groups") or [{}]:
        variants = [
            Settings(algorithm=algorithm, **_select_settings(values))
            for values in (file_table | group, file_table | group | flags)
            for algorithm in group.get("algorithms") or values.get("algorithms", [Settings.algorithm])
        ]
        _check_settings_are_read(group, variants)
        all_variants += variants
    _check_settings_are_read(file_table, all_variants)
