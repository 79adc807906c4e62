"""Which settings an algorithm reads: those that its spec declares, and those of its selected components."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.settings import OVERLAY_AUGMENTATIONS, Settings
from simgrl_jax.errors import Refusal


class _Condition(NamedTuple):
    is_met: Callable[[Settings], bool]
    hint: str


_FEATURE_TRUNK = _Condition(lambda settings: settings.components.trunk == "feature", "It needs --trunk feature.")
_OVERLAY = _Condition(
    lambda settings: settings.components.strong_augmentation in OVERLAY_AUGMENTATIONS,
    f"It needs a --strong-augmentation out of {', '.join(OVERLAY_AUGMENTATIONS)}.",
)

# Any algorithm reads these settings if the condition is met, whether or not it declares them.
_IMPLIED_SETTINGS = {
    **dict.fromkeys(("frame_layers", "frame_filters"), _FEATURE_TRUNK),
    **dict.fromkeys(("overlay", "overlay_alpha", "overlay_alpha_spread", "overlay_bank", "overlay_refresh"), _OVERLAY),
    "overlay_shift": _Condition(
        lambda settings: settings.components.strong_augmentation == "shifted_overlay",
        "It needs --strong-augmentation shifted_overlay.",
    ),
    "second_stride": _Condition(lambda settings: settings.layers > 1, "It needs --layers 2 or more."),
    "options": _Condition(lambda settings: bool(settings.extension), "It needs --extension."),
}

# An algorithm that declares one of these reads it only if the condition is met.
_CONDITIONAL_SETTINGS = {
    "clean_weight": _Condition(
        lambda settings: bool(settings.components.strong_augmentation), "It needs a --strong-augmentation."
    ),
    **{
        name: _Condition(lambda settings: settings.strong_augmentation == "own", "--strong-augmentation replaces it.")
        for spec in ALGORITHMS.values()
        if (name := spec.strong_augmentation_setting)
    },
}

# Every algorithm reads the settings that are not in this set.
_OPTIONAL_SETTINGS = set(_IMPLIED_SETTINGS).union(*(spec.declared_settings for spec in ALGORITHMS.values()))


def find_unread_settings(settings: Settings) -> set[str]:
    """The names of the settings that have no effect on this run. An extension may read any setting."""
    if settings.extension:
        return set()
    implied = {name for name, condition in _IMPLIED_SETTINGS.items() if condition.is_met(settings)}
    disabled = {name for name, condition in _CONDITIONAL_SETTINGS.items() if not condition.is_met(settings)}
    return _OPTIONAL_SETTINGS - implied - (settings.spec.declared_settings - disabled)


def make_unread_setting_error(name: str, algorithm_names: Iterable[str]) -> Refusal:
    """The error for the setting `name`, which none of `algorithm_names` reads."""
    sentences = [f"{name} has no effect on {', '.join(dict.fromkeys(algorithm_names))}, so remove it."]
    if readers := [each for each in ALGORITHMS if name not in find_unread_settings(Settings(algorithm=each))]:
        sentences.append(f"With their default components, these algorithms read it: {', '.join(readers)}.")
    if condition := (_IMPLIED_SETTINGS | _CONDITIONAL_SETTINGS).get(name):
        sentences.append(condition.hint)
    return Refusal(" ".join(sentences))
