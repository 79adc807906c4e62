"""Parsing, validation and resolution of settings, and the names of runs."""

import pytest
from updates import make_settings

from simgrl_jax import Config
from simgrl_jax.config.algorithms import ALGORITHMS, INTERPRETATIONS
from simgrl_jax.config.identity import get_default_run_path, is_replication
from simgrl_jax.config.presets import PRESETS
from simgrl_jax.config.user_config import get_overrides
from simgrl_jax.config.values import parse_count
from simgrl_jax.errors import Refusal
from simgrl_jax.runs.migrations import read_stored_settings


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("500k", 500_000),
        ("1.5k", 1500),
        ("1.1K", 1100),
        ("0.5M", 500_000),
        ("5e5", 500_000),
        ("500,000", 500_000),
        ("1_000_000", 10**6),
    ],
)
def test_count_accepts_suffixes_exponents_and_separators(text, count):
    assert parse_count(text) == make_settings("full", steps=text).steps == count


@pytest.mark.parametrize("text", ["", "k", "1.5", "1,5k", "1,500k", "500.000", "1.0001k", "nan", "inf", "1e999", "5 0"])
def test_invalid_or_ambiguous_count_is_rejected(text):
    with pytest.raises(Refusal, match="not an integer"):
        parse_count(text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"batch_size": 0}, "batch_size .* not 0"),
        ({"steps": -5}, "steps .* not -5"),
        ({"steps": 10**10}, "at most 1,000,000,000"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"critic_learning_rate": float("nan")}, "critic_learning_rate .* not nan"),
        ({"actor_learning_rate": 0}, "above 0"),
        ({"tensorboard": "no"}, "True or False"),
        ({"replay_capacity": 2, "num_envs": 1}, "shorter than a stack"),
        ({"frame_size": 30}, "too small for 11 layers, which need 43"),
        ({"frame_layers": 11}, "join"),
        ({"algorithm": "svea", "trunk": "feature", "frame_layers": 11}, "join"),
        ({"devices": 3}, "126 or 129"),
        ({"algorithm": "soda", "auxiliary_batch_size": 30, "devices": 4}, "auxiliary_batch_size 30 .* 28 or 32"),
        ({"algorithm": "ear", "batch_size": 9, "devices": 3}, "groups of 2. Use 6 or 12"),
        ({"algorithm": "drq", "actor_loss": "sada"}, "--strong-augmentation"),
        ({"overlay_alpha": 0.8, "overlay_alpha_spread": 0.25}, "within 0 to 1"),
        ({"task": "finger_spn"}, "finger_spin"),
        ({"task": ""}, "Unknown task ''"),
        ({"algorithm": "simgr"}, "simgrl"),
        ({"precision": "bf16"}, "float16"),
        ({"eval_modes": ["train", "video_hrd"]}, "video_hard"),
    ],
)
def test_invalid_setting_is_rejected_with_its_cause(overrides, message):
    with pytest.raises(Refusal, match=message):
        make_settings("full", **overrides)


def test_unknown_preset_suggests_nearest_name():
    with pytest.raises(Refusal, match="full"):
        Config(task="finger_spin", preset="ful")


@pytest.mark.parametrize(
    "spellings", [("finger_spin", "finger-spin", "Finger_Spin"), ("ball_in_cup_catch", "cup_catch")]
)
def test_task_and_algorithm_spellings_resolve_to_one_run(spellings):
    names = "simgrl_f", "SimGRL-F"
    (settings,) = {make_settings("full", task=task, algorithm=name) for task in spellings for name in names}
    assert get_default_run_path(settings, "procedural").name == f"{spellings[0]}-simgrl_f-full-procedural-seed0"


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("simgrl+image_trunk", {"trunk": "image"}),
        ("simgrl+rotation", {"strong_augmentation": "Rotation"}),
        ("simgrl+sada_actor+spread0.25", {"actor_loss": "sada", "overlay_alpha_spread": 0.25}),
        ("svea+convolution", {"algorithm": "svea", "svea_augmentation": "convolution"}),
        ("drq+feature_trunk+boxes", {"algorithm": "drq", "trunk": "feature", "strong_augmentation": "boxes"}),
        ("drq", {"algorithm": "drq", "overlay_alpha_spread": 0.25}),
    ],
)
def test_run_name_lists_replaced_components(name, overrides):
    path = get_default_run_path(make_settings(**overrides), "procedural")
    assert path.name == f"finger_spin-{name}-debug-procedural-seed0"


def test_naming_default_components_gives_the_same_settings():
    assert make_settings(trunk="feature", strong_augmentation="shifted-overlay", actor_loss="plain") == make_settings()


@pytest.mark.parametrize(
    ("task", "action_repeat", "quantile"),
    [("finger_spin", 2, 0.95), ("cartpole_swingup", 8, 0.98), ("cup_catch", 4, 0.98), ("walker_walk", 4, 0.95)],
)
def test_task_defaults_apply_unless_overridden(task, action_repeat, quantile):
    settings = make_settings("full", task=task)
    assert (settings.action_repeat, settings.sgqn_quantile) == (action_repeat, quantile)
    assert make_settings("full", task=task, action_repeat=3).action_repeat == 3
    assert get_overrides(Config(task=task, action_repeat=3))["action_repeat"] == 3


def test_full_preset_keeps_the_hyperparameters_of_the_paper():
    full, paper = vars(make_settings("full")), vars(make_settings("paper"))
    differences = {name for name in full if full[name] != paper[name] and not name.startswith(("eval", "log"))}
    assert differences == {"preset", "precision", "num_envs", "overlay", "overlay_refresh", "render_quality"}
    expected = {"steps": 500_000, "replay_capacity": 500_000, "batch_size": 128, "overlay": "places365"}
    assert {name: paper[name] for name in expected} == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_values_are_valid(preset):
    assert make_settings(preset, task="walker_walk", **PRESETS[preset]) == make_settings(preset, task="walker_walk")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_defaults_are_valid(name):
    for defaults in ALGORITHMS[name].defaults:
        assert set(defaults.presets) <= PRESETS.keys()
        config = Config(task="finger_spin", **defaults.values)
        assert {key: getattr(config, key) for key in defaults.values} == defaults.values


def test_replication_requires_the_values_of_the_paper_preset():
    assert is_replication(make_settings("paper", steps="500k", seed=3, algorithm="svea", log_every=7))
    assert not is_replication(make_settings("full"))
    assert not is_replication(make_settings("paper", replay_capacity=2000))
    assert not is_replication(make_settings("paper", actor_loss="sada"))


def test_interpretations_are_never_replications():
    names = {name for name in ALGORITHMS if not is_replication(make_settings("paper", algorithm=name))}
    assert names == set(INTERPRETATIONS)


def test_setting_missing_from_stored_run_takes_its_default():
    record = vars(make_settings("full")) | {"format_version": 1}
    del record["n_step"]
    assert read_stored_settings(record, "config.json") == make_settings("full")
