"""What the package knows about a built-in algorithm without importing it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple


class ComponentChoices(NamedTuple):
    """The components that the settings of the same names can replace."""

    trunk: str = "image"
    strong_augmentation: str | None = None
    actor_loss: str = "plain"


class Defaults(NamedTuple):
    """An algorithm's default `values` under `presets`, for `tasks` or else for every task."""

    presets: tuple[str, ...]
    values: Mapping[str, Any]
    tasks: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """
    Attributes:
        name: The value of `--algorithm`.
        display_name: Its name in tables and plots.
        builder: The "module:function" that maps `Settings` to an `Algorithm`.
        color: Its color in plots.
        settings: The shared settings that it reads, out of those that not every algorithm reads. Those of its trunk
            and its strong augmentation are implied.
        own_settings: A dataclass of the settings that only it reads. They become fields of `Settings`.
        defaults: These take precedence over the preset's values, and later entries over earlier ones.
        strong_augmentation_setting: The name of an own setting that selects its strong augmentation.
        batch_multiple: `batch_size` must be a multiple of this.
        uses_attribution: Whether a loss backpropagates to the pixels.
        is_interpretation: Whether it has not been checked against its paper, which every result then states.
    """

    name: str
    display_name: str
    paper: str
    builder: str
    color: str
    settings: tuple[str, ...]
    components: ComponentChoices = dataclasses.field(default_factory=ComponentChoices)
    own_settings: type | None = None
    defaults: tuple[Defaults, ...] = ()
    strong_augmentation_setting: str | None = None
    batch_multiple: int = 1
    uses_attribution: bool = False
    is_interpretation: bool = False

    @property
    def declared_settings(self) -> set[str]:
        own_fields = dataclasses.fields(self.own_settings) if self.own_settings else ()
        return {*self.settings, *(field.name for field in own_fields)}

    def get_defaults(self, preset: str, task: str) -> dict[str, Any]:
        entries = (each for each in self.defaults if preset in each.presets and task in (each.tasks or [task]))
        return {name: value for entry in entries for name, value in entry.values.items()}
