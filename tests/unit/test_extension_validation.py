"""The checks of an extension and of the components that it returns."""

import sys
import textwrap

import pytest

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.errors import Refusal

INVALID_EXTENSIONS = """
from dataclasses import replace

def return_none(algorithm, settings): return None
def replace_encoder(algorithm, settings): return replace(algorithm, encoder=lambda frames: frames)
"""
CALL = "def __call__(self, critic, step, target): return 0"
VIEW = "def view(self, step): return step.strong_view()"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """A function that writes its argument to the importable module `my_components`."""
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "my_components.py").write_text
    sys.modules.pop("my_components", None)


def make_extended_algorithm(write_module, component, base, body, algorithm="svea"):
    source = f"""
from dataclasses import dataclass, replace
from simgrl_jax.agents import actor_losses, augmentations, losses, parts
from simgrl_jax.agents.algorithms import cg2a

@dataclass(frozen=True)
class Custom({base}):
    clean_weight: float = 0.5
{textwrap.indent(body, "    ")}

def extend(algorithm, settings):
    return replace(algorithm, {component}=Custom())
"""
    write_module(source)
    return make_algorithm(Settings(algorithm=algorithm, extension="my_components:extend"))


@pytest.mark.parametrize("extension", ["ideas.py", "ideas.py:agreement"])
def test_file_name_as_extension_is_rejected(extension):
    with pytest.raises(Refusal, match="module:function"):
        Config(task="finger_spin", extension=extension)


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        ("no_components:return_none", "No module named 'no_components'"),
        ("my_components:retrun_none", "no attribute 'retrun_none'"),
        ("my_components:return_none", "returns an Algorithm"),
        ("my_components:replace_encoder", "encoder must be an instance of a Flax module"),
    ],
)
def test_invalid_extension_is_rejected(extension, message, write_module):
    write_module(INVALID_EXTENSIONS)
    with pytest.raises(Refusal, match=message):
        make_algorithm(Settings(extension=extension))


@pytest.mark.parametrize(
    ("component", "base", "body", "message"),
    [
        (
            "actor_loss",
            "actor_losses.SacActorLoss",
            CALL,
            r"defines __call__, which is never called.* inputs\(critic, ",
        ),
        ("actor_loss", "", CALL, "has no draw"),
        ("actor_loss", "parts.ActorLoss", "def draw(self, key, context): pass", "has no inputs"),
        (
            "actor_loss",
            "actor_losses.SacActorLoss",
            "def inputs(self, critic): pass",
            "cannot take the arguments of in",
        ),
        ("critic_loss", "cg2a.Cg2aCriticLoss", CALL, "defines __call__"),
        ("critic_loss", "losses.SveaCriticLoss", VIEW, "defines view"),
        ("critic_loss", "losses.Plain", f"{CALL}\n{VIEW}", "defines view"),
        ("critic_loss", "losses.Plain", "def next_view(self, step): pass", "defines next_view"),
        ("strong", "augmentations.Rotation", CALL, "defines __call__"),
        ("weak", "augmentations.Identity", "def apply(self, key, frames): pass", "defines apply"),
        ("weak", "", "def __call__(self, key, frames): pass", "has no margin"),
        ("auxiliary", "", "def init(self, key, networks, critic): pass", "has no draw"),
    ],
)
def test_component_with_missing_or_unused_method_is_rejected(component, base, body, message, write_module):
    with pytest.raises(Refusal, match=f"{component} .*{message}"):
        make_extended_algorithm(write_module, component, base, body)


@pytest.mark.parametrize(
    ("component", "base", "body"),
    [
        ("critic_loss", "losses.Plain", VIEW),
        ("critic_loss", "losses.Plain", f"{VIEW}\ndef __call__(self, *arguments): return super().__call__(*arguments)"),
        ("critic_loss", "losses.SveaCriticLoss", f"{CALL} + self.scale_loss()\ndef scale_loss(self): pass"),
        ("critic_loss", "losses.Plain", "def _describe(self): pass"),
        ("actor_loss", "actor_losses.SacActorLoss", f"{CALL}\ndef inputs(self, *arguments): return self(*arguments)"),
    ],
)
def test_component_whose_methods_are_all_called_is_accepted(component, base, body, write_module):
    assert type(getattr(make_extended_algorithm(write_module, component, base, body), component)).__name__ == "Custom"


def test_strong_augmentation_that_no_loss_reads_is_rejected(write_module):
    with pytest.raises(Refusal, match="no loss reads"):
        make_extended_algorithm(write_module, "strong", "augmentations.Rotation", "", "drq")
