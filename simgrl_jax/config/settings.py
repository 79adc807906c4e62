"""`Settings`: the shared groups and every algorithm's own settings, as one flat value."""

import dataclasses
from typing import TYPE_CHECKING, Any

from simgrl_jax.config.algorithm_spec import AlgorithmSpec, ComponentChoices
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.groups import SharedSettings
from simgrl_jax.config.options import format_option_label

OVERLAY_AUGMENTATIONS = ("overlay", "shifted_overlay", "sada_mix")
_OWN_GROUPS = tuple(dict.fromkeys(spec.own_settings for spec in ALGORITHMS.values() if spec.own_settings))
GROUPS: tuple[type, ...] = (*reversed(SharedSettings.__bases__), *_OWN_GROUPS)

if TYPE_CHECKING:

    class _OwnSettings:
        def __getattr__(self, name: str) -> Any: ...

else:
    _OwnSettings = dataclasses.make_dataclass("_OwnSettings", [], bases=_OWN_GROUPS[::-1], frozen=True)


@dataclasses.dataclass(frozen=True)
class Settings(_OwnSettings, SharedSettings):
    """A run's resolved settings. The field defaults are the `paper` preset's; `Config` requests others."""

    @property
    def spec(self) -> AlgorithmSpec:
        return ALGORITHMS[self.algorithm]

    @property
    def components(self) -> ComponentChoices:
        """The algorithm's default components, except where a setting replaces one."""
        choices = self.spec.components
        if name := self.spec.strong_augmentation_setting:
            choices = choices._replace(strong_augmentation=getattr(self, name))
        return choices._replace(**{name: value for name in choices._fields if (value := getattr(self, name)) != "own"})

    @property
    def algorithm_name(self) -> str:
        """The algorithm with its replaced components, such as simgrl+sada_actor. Results carry this name."""
        choices = self.components
        labels = f"{choices.trunk}_trunk", str(choices.strong_augmentation), f"{choices.actor_loss}_actor"
        words = [
            label
            for label, choice, default in zip(labels, choices, self.spec.components, strict=True)
            if choice != default
        ]
        if self.overlay_alpha_spread and choices.strong_augmentation in OVERLAY_AUGMENTATIONS:
            words.append(f"spread{self.overlay_alpha_spread:g}")
        words += [self.extension.replace(":", "."), format_option_label(self.options)]
        return "+".join(filter(None, [self.algorithm, *words]))


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
IDENTITY_FIELDS = tuple(name for name, field in FIELDS.items() if not field.metadata["mutable_on_resume"])
