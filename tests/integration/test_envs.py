"""Single suite environments, compared with unmodified dm_control."""

import contextlib

import numpy as np
import pytest
from simulators import compute_mean_difference, import_suite, open_environment

from simgrl_jax.config.resolution import Config, resolve_settings
from simgrl_jax.config.tasks import TASKS, resolve_task
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.rendering import procedural_backgrounds
from simgrl_jax.envs.rendering.chroma_key import replace_green
from simgrl_jax.evaluation.scenes import make_scene, make_training_scene


@pytest.fixture(scope="module")
def suite():
    return import_suite()


@pytest.fixture
def make_env():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(open_environment(*args, **{"quality": "stock"} | options))


def render_with_edited_xml(suite, domain, task, sky=(), materials=()):
    """The first frame of seed 0, after (old, new) replacements in the two asset files."""
    xml, assets = getattr(suite, domain).get_model_and_assets()
    assets = dict(assets)
    for file, edits in [("./common/skybox.xml", sky), ("./common/materials.xml", materials)]:
        for old, new in edits:
            assert old.encode() in assets[file]
            assets[file] = assets[file].replace(old.encode(), new.encode())
    env = suite.load(domain, task, task_kwargs={"random": 0})
    env.physics.reload_from_xml_string(xml, assets)
    env.reset()
    frame = env.physics.render(84, 84, camera_id=0)
    env.physics.free()
    return frame


def test_task_table_matches_dm_control_suite(suite):
    assert {(task.domain, task.task) for task in TASKS.values() if task.family == "suite"} == set(suite.ALL_TASKS)


@pytest.mark.parametrize("name", ["finger_spin", "reacher_easy", "quadruped_escape"])
def test_episodes_match_stock_dm_control(suite, make_env, name):
    env, task = make_env(name), resolve_task(name)
    stock = suite.load(task.domain, task.task, task_kwargs={"random": 0})
    spec, rng = stock.action_spec(), np.random.default_rng(0)
    for _ in range(2):
        stock.reset()
        assert compute_mean_difference(env.reset(), stock.physics.render(84, 84, camera_id=0)) < 0.02
        action = rng.uniform(-1, 1, spec.shape).astype(np.float32)
        control = spec.minimum + (action.astype(float) + 1) / 2 * (spec.maximum - spec.minimum)
        step = env.step(action)
        assert step.reward == pytest.approx(sum(stock.step(control).reward for _ in range(4)))
        np.testing.assert_allclose(env.physics.data.qpos, stock.physics.data.qpos, atol=1e-9)
        assert compute_mean_difference(step.frame, stock.physics.render(84, 84, camera_id=0)) < 0.02
    stock.physics.free()


def test_fast_quality_is_close_to_stock(make_env):
    fast, stock = (make_env("finger_spin", quality=quality).reset() for quality in ("fast", "stock"))
    assert 0 < compute_mean_difference(fast, stock) < 0.1


def test_color_mode_matches_edited_xml(suite, make_env):
    noise = np.random.RandomState(1).standard_normal((100, 3, 3))[np.random.RandomState(0).randint(100)]
    floor, body, sky = np.clip([(0.1, 0.2, 0.3), (0.7, 0.5, 0.3), (0.4, 0.6, 0.8)] + 0.2 * noise, 0, 1)
    floor, light_floor, body, sky = (
        " ".join(map(str, color)) for color in (floor, np.minimum(floor + 0.1, 1), body, sky)
    )
    materials = [(".1 .2 .3", floor), ('rgb2=".2 .3 .4', f'rgb2="{light_floor}'), (".7 .5 .3", body)]
    expected = render_with_edited_xml(suite, "walker", "walk", [(".4 .6 .8", sky)], materials)
    assert compute_mean_difference(make_env("walker_walk", "color_hard").reset(), expected) < 0.02


@pytest.mark.parametrize("domain, task, count", [("walker", "walk", 6545), ("finger", "spin", 6581)])
def test_green_screen_matches_edited_xml(suite, make_env, domain, task, count):
    sky = [(old, ".2 .8 .2") for old in (".4 .6 .8", "0 0 0", "1 1 1")]
    green = render_with_edited_xml(suite, domain, task, sky, [(old, ".2 .8 .2") for old in (".1 .2 .3", ".2 .3 .4")])
    background = next(procedural_backgrounds.stream_frames(1, 84))
    frame = make_env(f"{domain}_{task}", "video_procedural").reset()
    assert compute_mean_difference(frame, replace_green(green, background)) < 0.05
    assert (frame == background).all(axis=-1).sum() == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize("size", [24, 48])
def test_small_video_frames_are_area_averages_of_the_benchmark_frames(make_env, size):
    large, small = (make_env("cartpole_swingup", "video_procedural", frame_size) for frame_size in (84, size))
    action = np.ones(1, np.float32)
    for large_frame, frame in [(large.reset(), small.reset()), (large.step(action).frame, small.step(action).frame)]:
        # 336 is a multiple of all three sizes.
        enlarged = large_frame.repeat(4, axis=0).repeat(4, axis=1)
        expected = enlarged.reshape(size, 336 // size, size, 336 // size, 3).mean(axis=(1, 3))
        np.testing.assert_allclose(frame, expected, atol=0.51)


def test_mask_of_small_video_frame_equals_training_mask(make_env):
    video, train = (make_env("walker_walk", mode, 48) for mode in ("video_procedural", "train"))
    video.reset(), train.reset()
    assert train.render_mask().sum() > 50
    np.testing.assert_array_equal(video.render_mask(), train.render_mask())


def test_task_without_time_limit_is_truncated_within_action_repeat(make_env):
    env = make_env("lqr_lqr_2_1", repeat=600)
    env.reset()
    outcomes = [env.step(np.zeros(1, np.float32))[2:5] for _ in range(env.get_info().episode_steps)]
    assert outcomes == [(False, False, 600), (False, True, 400)]


def test_termination_within_action_repeat_sums_only_received_rewards(make_env):
    env = make_env("lqr_lqr_2_1")
    env.reset()
    with env.physics.reset_context():  # At rest in the origin, which is the goal.
        pass
    assert env.step(np.zeros(1, np.float32))[1:5] == (1.0, True, False, 1)


def test_coarse_quality_is_close_to_stock_and_only_for_training(make_env):
    coarse, stock = (make_env("walker_walk", size=48, quality=quality).reset() for quality in ("coarse", "stock"))
    assert 0 < compute_mean_difference(coarse, stock) < 1
    settings = resolve_settings(Config(task="walker_walk"), "small")
    assert make_training_scene(settings, 48).quality == "coarse"
    assert make_scene(settings, resolve_mode("train"), 48).quality == "fast"
