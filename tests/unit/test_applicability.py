"""Which settings each algorithm reads, checked against the objects that are built from them."""

import dataclasses
import functools
import typing

import jax
import numpy as np
import pytest
from updates import get_compiled_functions, get_random_replay, make_settings, sample_batch_and_draws

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.policy_model import make_policy_model
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.config.applicability import find_unread_settings
from simgrl_jax.config.identity import is_replication
from simgrl_jax.config.resolution import collect_overrides, resolve_settings
from simgrl_jax.config.settings import FIELDS, Settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.training.overlay_bank import OverlayBank, describe_overlay_source

COMPONENT_CHOICES = [
    {},
    {"trunk": "image"},
    {"trunk": "feature"},
    {"svea_augmentation": "convolution"},
    {"layers": 1, "trunk": "image"},
    *({"strong_augmentation": name} for name in typing.get_args(FIELDS["strong_augmentation"].type)[1:]),
]


def build_components(settings):
    """A comparable value of everything that `settings` determine in the update and in its overlay images."""
    algorithm = make_algorithm(settings)
    source = describe_overlay_source(settings, algorithm)
    bank = OverlayBank(source, settings, None)
    bank._make_bank = lambda index, size: (index, settings.overlay_bank)
    return algorithm, make_policy_model(settings, algorithm, 2), source, bank.get_images(10**6)


def change_setting(settings, name):
    value = getattr(settings, name)
    if name in ("overlay", "svea_augmentation"):
        changed = {"places365": "procedural", "overlay": "convolution", "convolution": "overlay"}[value]
    else:
        changed = not value if isinstance(value, bool) else value + type(value)(1 if isinstance(value, int) else 0.01)
    return dataclasses.replace(settings, **{name: changed})


def test_unread_settings_are_those_that_leave_the_components_unchanged(monkeypatch):
    monkeypatch.setattr(jax, "device_put", lambda value, sharding: value)
    names = ["overlay", "svea_augmentation", *(name for name in FIELDS if FIELDS[name].type in (int, float, bool))]
    without_effect = {}
    for settings in (Settings(algorithm=name, **choice) for name in ALGORITHMS for choice in COMPONENT_CHOICES):
        original = build_components(settings)
        without_effect[settings] = {
            name for name in names if build_components(change_setting(settings, name)) == original
        }
    # The loop, the replay buffer and the environments read these for every algorithm.
    always_read = set.intersection(*without_effect.values())
    for settings, expected in without_effect.items():
        # The next test covers `auxiliary_batch_size`, and only an extension reads `options`.
        assert find_unread_settings(settings) - {"auxiliary_batch_size", "options"} == expected - always_read, settings


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_auxiliary_batch_size_is_read_only_if_a_batch_of_that_size_is_sampled(algorithm):
    compiled = get_compiled_functions(1, algorithm=algorithm, auxiliary_batch_size=17)
    replay = get_random_replay(compiled.settings.replay_capacity, compiled.rendered_size)
    images = np.zeros((4, 30, 30, 3), np.uint8)
    samples = jax.eval_shape(functools.partial(sample_batch_and_draws, compiled), 0, replay, images)
    is_sampled = any(leaf.shape[:1] == (17,) for leaf in jax.tree.leaves(samples))
    assert is_sampled == ("auxiliary_batch_size" not in find_unread_settings(compiled.settings))


def test_extension_accepts_every_setting():
    config = Config(task="finger_spin", algorithm="drq", sgqn_quantile=0.8, extension="ideas:agreement")
    assert collect_overrides(config, resolve_settings(config, "debug"), None)["sgqn_quantile"] == 0.8


def test_unread_setting_of_a_stored_run_does_not_affect_replication():
    assert is_replication(make_settings("paper", algorithm="drq", clean_weight=0.9))
