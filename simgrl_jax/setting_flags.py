"""The settings as command-line flags, in groups and with their resolved defaults."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection
from typing import Annotated, Any

import tyro

from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.presets import PRESETS
from simgrl_jax.config.resolution import get_defaults
from simgrl_jax.config.settings import FIELDS, GROUPS, Settings
from simgrl_jax.config.tasks import BENCHMARK_TASKS, TASKS

_FIELD_DEFAULTS = Settings()


def describe_default(text: str) -> Any:
    """An annotation for a flag whose default is computed."""
    return tyro.conf.arg(help_behavior_hint=f"(default: {text})")


def make_flag_groups(excluded: Collection[str] = ()) -> type:
    """A base class for a command's flags, with a field for each group of settings but the `excluded` settings."""
    defaults = {
        (preset, task, algorithm): get_defaults(preset, TASKS[task], algorithm)
        for preset in PRESETS
        for task in BENCHMARK_TASKS
        for algorithm in ALGORITHMS
    }
    group_fields = []
    for group in GROUPS:
        owner = next((spec for spec in ALGORITHMS.values() if spec.own_settings is group), None)
        fields = [
            _make_flag(field.name, defaults, owner.name if owner else Settings.algorithm)
            for field in dataclasses.fields(group)
            if field.name not in excluded
        ]
        namespace = {"__doc__": f"{owner.display_name} ({owner.paper})." if owner else group.__doc__}
        group_class = dataclasses.make_dataclass(group.__name__, fields, namespace=namespace, frozen=True, kw_only=True)
        title = group.__name__.removesuffix("Settings").lower()
        annotation = Annotated[group_class, tyro.conf.OmitArgPrefixes, tyro.conf.arg(name=title)]  # type: ignore[valid-type]
        group_fields.append((f"{title}_settings", annotation))
    return dataclasses.make_dataclass("FlagGroups", group_fields, frozen=True, kw_only=True)


def flatten_flags(flags: Any) -> dict[str, Any]:
    """The values of all flags by name, whichever group they are in."""
    values: dict[str, Any] = {}
    for name, value in vars(flags).items():
        values |= vars(value) if name.endswith("_settings") else {name: value}
    return values | {"options": [word for words in values["options"] for word in words] or None}


def _make_flag(name: str, defaults: dict[tuple[str, str, str], dict[str, Any]], algorithm: str) -> tuple:
    field = FIELDS[name]
    help_text = f"One of {', '.join(ALGORITHMS)}." if name == "algorithm" else field.metadata["help"]
    if name == "task":
        return name, str, dataclasses.field(metadata={"help": help_text})
    if name == "options":  # Appended, or a repeated --options would discard the earlier ones.
        spec = tyro.conf.arg(metavar="[NAME=VALUE ...]", help_behavior_hint="(default: none)")
        words: Any = Annotated[tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, spec]
        return name, words, dataclasses.field(default=(), metadata={"help": help_text})
    hint = field.metadata["default_text"] or _describe_defaults(name, defaults, algorithm)
    annotation = Annotated[field.type | None, describe_default(hint)]  # type: ignore[name-defined]
    return name, annotation, dataclasses.field(default=None, metadata={"help": help_text})


def _describe_defaults(name: str, defaults: dict[tuple[str, str, str], dict[str, Any]], algorithm: str) -> str:
    """Such as "24 in debug; 48 in small; 84 in full, paper"."""
    values = {key: _format_value(each.get(name, getattr(_FIELD_DEFAULTS, name))) for key, each in defaults.items()}
    presets_by_text = defaultdict(list)
    for preset in PRESETS:
        tasks_by_value = defaultdict(list)
        for task in BENCHMARK_TASKS:
            tasks_by_value[values[preset, task, algorithm]].append(task)
        usual, *others = sorted(tasks_by_value, key=lambda value: -len(tasks_by_value[value]))
        exceptions = ", ".join(f"{' and '.join(tasks_by_value[value])} {value}" for value in others)
        presets_by_text[f"{usual} [{exceptions}]" if others else usual].append(preset)
    text = "; ".join(f"{text} in {', '.join(presets)}" for text, presets in presets_by_text.items())
    text = text if len(presets_by_text) > 1 else next(iter(presets_by_text))
    differing = (key[2] for key, value in values.items() if value != values[*key[:2], algorithm])
    is_shared = algorithm == Settings.algorithm
    return f"{text}; differs for {names}" if is_shared and (names := ", ".join(dict.fromkeys(differing))) else text


def _format_value(value: Any) -> str:
    if value in ("", {}):
        return "none"
    return str(value)
