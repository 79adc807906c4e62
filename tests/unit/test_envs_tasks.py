"""Task and mode names, the backend registry and the chroma key. No simulator runs."""

import colorsys
import importlib.util
import typing

import numpy as np
import pytest

from simgrl_jax.config.identity import get_default_run_path, is_replication
from simgrl_jax.config.modes import get_default_test_mode, get_task_modes
from simgrl_jax.config.resolution import Config, resolve_settings
from simgrl_jax.config.tasks import Family, resolve_task
from simgrl_jax.envs.backends.registry import BACKENDS
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.rendering.chroma_key import replace_green
from simgrl_jax.errors import Refusal


@pytest.mark.parametrize(
    "spelling, expected",
    [
        ("Finger-Spin", ("finger_spin", 2, True)),
        ("cup_catch", ("ball_in_cup_catch", 4, True)),
        ("cartpole_swingup", ("cartpole_swingup", 8, True)),
        ("humanoid_CMU_run", ("humanoid_cmu_run", 4, False)),
        ("Robot-Reach", ("robot_reach", 1, False)),
        ("Brax/Half-Cheetah", ("brax/halfcheetah", 1, False)),
        (" Gymnasium/phys2d/Pendulum-v0", ("gymnasium/phys2d/Pendulum-v0", 1, False)),
    ],
)
def test_task_name_variants_resolve_to_canonical_name_and_defaults(spelling, expected):
    task = resolve_task(spelling)
    assert (task.name, task.action_repeat, task.is_benchmark) == expected


@pytest.mark.parametrize(
    "resolve, name, hint",
    [
        (resolve_task, "finger_spn", "finger_spin"),
        (resolve_task, "", "walker_walk"),
        (resolve_task, "brax/hoper", "brax/hopper"),
        (resolve_task, "gymnasium/", "Pendulum-v1"),
        (resolve_task, "factory/my_module", "my_module:make"),
        (resolve_mode, "trian", "train"),
        (resolve_mode, "distracting_0.35", "distracting_0.3"),
    ],
)
def test_unknown_name_is_rejected_with_suggestion(resolve, name, hint):
    with pytest.raises(Refusal, match=hint):
        resolve(name)


@pytest.mark.parametrize(
    "name, mode",
    [
        ("reacher_easy", "video_easy"),
        ("quadruped_escape", "video_hard"),
        ("brax/reacher", "video_easy"),
        ("humanoid_run", "distracting_0.1"),
        ("brax/hopper", "shift_easy"),
        ("robot_reach", "video_hard"),
        ("walker_walk", "test1"),
        ("gymnasium/Pendulum-v1", "color_hard"),
    ],
)
def test_incompatible_mode_is_rejected_before_its_data_is_located(name, mode):
    with pytest.raises(Refusal, match=f"{mode} cannot apply to {name}.*Choose from: train"):
        resolve_settings(Config(task=name, eval_modes=[mode]), "debug")
    assert get_default_test_mode(resolve_task(name)) in get_task_modes(resolve_task(name))


@pytest.mark.parametrize(
    "name, modes, directory",
    [
        ("robot_pegbox", ("train", "test1", "test2", "test3"), "robot_pegbox"),
        ("brax/hopper", ("train", "video_hard"), "brax_hopper"),
        ("gymnasium/../my.envs:Push-v0", ("train",), "gymnasium_.._my.envs_Push_v0"),
    ],
)
def test_non_benchmark_task_gets_default_modes_and_safe_directory_name_and_is_not_a_replication(name, modes, directory):
    settings = resolve_settings(Config(task=name), "paper")
    assert (settings.eval_modes, is_replication(settings)) == (modes, False)
    assert get_default_run_path(settings, "places365").parts == ("runs", f"{directory}-simgrl-paper-places365-seed0")


def test_chroma_key_matches_hsv_reference():
    colors = np.random.default_rng(0).integers(1, 256, size=(100, 200, 3), dtype=np.uint8)
    hue, saturation, value = np.apply_along_axis(lambda rgb: colorsys.rgb_to_hsv(*rgb), -1, colors / 255).T
    margin = np.min([360 * hue - 100, 185 - 360 * hue, 255 * saturation - 80, 255 * value - 70], axis=0).T
    keyed = ~replace_green(colors, np.zeros_like(colors)).any(axis=-1)
    np.testing.assert_array_equal(keyed, margin > -1e-9)


@pytest.mark.parametrize("family", typing.get_args(Family))
def test_every_task_family_has_a_backend_whose_modules_exist(family):
    backend = BACKENDS[family]
    assert importlib.util.find_spec(backend.worker_module)
    assert importlib.util.find_spec(backend.batch_class.partition(":")[0])
