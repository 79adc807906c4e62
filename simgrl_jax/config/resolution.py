"""Resolves a `Config` into `Settings`, with the defaults of the preset, the task, the algorithm and a stored run."""

from typing import Any

from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.applicability import find_unread_settings, make_unread_setting_error
from simgrl_jax.config.constraints import check_constraints
from simgrl_jax.config.modes import get_default_modes
from simgrl_jax.config.presets import PRESETS, TASK_SETTINGS
from simgrl_jax.config.settings import FIELDS, IDENTITY_FIELDS, Settings
from simgrl_jax.config.tasks import Task, resolve_task
from simgrl_jax.config.user_config import Config, get_overrides
from simgrl_jax.errors import Refusal


def resolve_settings(
    config: Config, default_preset: str, default_devices: int = 1, saved: dict[str, Any] | None = None
) -> Settings:
    """`apply_defaults`. Raises `Refusal` if the settings are inconsistent."""
    settings = apply_defaults(config, default_preset, default_devices, saved)
    check_constraints(settings)
    return settings


def apply_defaults(
    config: Config, default_preset: str, default_devices: int = 1, saved: dict[str, Any] | None = None
) -> Settings:
    """Takes each setting from `config`, else from the `saved` run's record, else from `get_defaults`."""
    task, preset = resolve_task(config.task), config.preset or default_preset
    spec = ALGORITHMS[config.algorithm or Settings.algorithm]
    values: dict[str, Any] = {"preset": preset, "devices": default_devices}
    values |= get_defaults(preset, task, spec.name)
    values |= (_get_saved_defaults(saved) if saved else {}) | get_overrides(config)
    # Naming an algorithm's default component must not make it another run.
    default_components = spec.components._asdict()
    if values.get(spec.strong_augmentation_setting or "") in (None, spec.components.strong_augmentation):
        values |= {name: "own" for name, choice in default_components.items() if values.get(name) == choice}
    values.setdefault("replay_capacity", get_default_capacity(values.get("steps", Settings.steps)))
    if "eval_modes" not in values:
        values["eval_modes"] = get_default_modes(task, require_clips=preset == "paper")
    return Settings(**values)


def get_defaults(preset: str, task: Task, algorithm: str) -> dict[str, Any]:
    """The values that replace the fields' defaults: the task's, then the preset's, then the algorithm's."""
    values: dict[str, Any] = {"action_repeat": task.action_repeat}
    for name, field in FIELDS.items():
        if task.domain in field.metadata["domain_defaults"]:
            values[name] = field.metadata["domain_defaults"][task.domain]
    values |= PRESETS[preset] | TASK_SETTINGS.get((preset, task.name), {})
    return values | ALGORITHMS[algorithm].get_defaults(preset, task.name)


def get_default_capacity(steps: int) -> int:
    return max(min(steps, Settings.replay_capacity), 1000)


def collect_overrides(config: Config, settings: Settings, saved: dict[str, Any] | None) -> dict[str, Any]:
    """The overrides to record for `config`, which resolved to `settings`.

    Raises:
        Refusal: If the algorithm does not read one, unless the `saved` run has already recorded that value.
    """
    persistent, unread = _get_persistent_overrides(saved) if saved else {}, find_unread_settings(settings)
    for name, value in get_overrides(config).items():
        if name in unread and persistent.get(name) != value:
            raise make_unread_setting_error(name, [settings.algorithm_name])
    return persistent | get_overrides(config)


def _get_saved_defaults(saved: dict[str, Any]) -> dict[str, Any]:
    """The defaults that a run began with. A longer budget, other data or a later release could change them."""
    if "imported" in saved:
        raise Refusal("That directory contains imported weights, which cannot be trained further. Choose another.")
    # An extension is imported, so only a command may name it, whatever the record lists in `overrides`.
    explicit = {"task", "preset", "extension", *saved["overrides"]} - _get_persistent_overrides(saved).keys()
    defaults = {name: saved[name] for name in IDENTITY_FIELDS if name not in explicit}
    # A default capacity follows the budget. A run that has exceeded its capacity keeps it, because it has learned
    # from fewer transitions than a larger replay buffer would have held.
    has_default_capacity = saved["replay_capacity"] == get_default_capacity(saved["steps"])
    if has_default_capacity and "replay_capacity" not in saved["overrides"]:
        del defaults["replay_capacity"]
    return defaults | {"eval_modes": tuple(saved["eval_modes"])}


def _get_persistent_overrides(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved run's overrides that a later command need not repeat: its capacity, and those that it never read."""
    names = {"replay_capacity", *find_unread_settings(Settings(**{name: saved[name] for name in FIELDS}))}
    return {name: value for name, value in saved["overrides"].items() if name in names}
