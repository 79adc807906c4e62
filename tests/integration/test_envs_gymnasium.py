"""The Gymnasium backend."""

import functools
import json
import re

import numpy as np
import pytest
import runs
from simulators import compute_mean_difference, find_software_renderer, make_test_scene, step_pool

from simgrl_jax import Config, evaluate
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.errors import Refusal

gymnasium = pytest.importorskip("gymnasium")
import user_envs  # noqa: E402


@pytest.fixture(scope="module")
def pool():
    with EnvPool(find_software_renderer(), 1) as pool:
        yield pool


@pytest.fixture(scope="module")
def two_worker_pool():
    with EnvPool(find_software_renderer(), 2) as pool:
        yield pool


def test_action_bounds_action_repeat_episode_ends_and_frames(pool):
    assert pool.load(make_test_scene(user_envs.make_time_limited_env, size=10, repeat=2), [0, 1]) == (4, 4)
    first = pool.reset()
    assert first.shape == (2, 10, 10, 3) and (first[0, :, :5] == first[0, 0, 0]).all() and not first[:, :, 5:].any()
    assert (first[0] != first[1]).any()
    # These actions are rescaled to (4, 0.5, 0, 7) and (2, -1, -30, 5).
    steps = [step_pool(pool, (1, 0.5, 1, 1), (-1, -1, -1, -1)) for _ in range(4)]
    assert [each.reward.tolist() for each in steps] == [[23, -48], [23, -48], [23, -24], [11.5, -48]]
    assert [each.success[0] for each in steps] == [0, 1, 0, 0]
    assert (steps[2].terminated.tolist(), steps[2].truncated.any()) == ([False, True], False)
    assert (steps[3].truncated.tolist(), steps[3].terminated.any()) == ([True, False], False)
    assert steps[3].frame[:, 0, 0, 0].tolist() == [7, 2]
    np.testing.assert_array_equal(pool.reset([2, 2]), [steps[3].first_frame[0], steps[2].first_frame[1]])


def test_dict_action_space_without_time_limit(pool):
    assert pool.load(make_test_scene(user_envs.DictActions), [0]) == (3, 2500)
    pool.reset()
    assert step_pool(pool, (0, 1, -1)).reward[0] == 4 * (5 + 10 - 3)
    with pytest.raises(Refusal, match="object_mask"):
        pool.get_masks()


def test_registered_environment_matches_gymnasium_and_resumes(pool):
    pytest.importorskip("pygame")
    from simgrl_jax.envs.interface import derive_episode_seeds

    stock = gymnasium.make("Pendulum-v1", render_mode="rgb_array")
    stock.reset(seed=derive_episode_seeds(3, 2)[0] // 2)
    pendulum = make_test_scene("gymnasium/Pendulum-v1", size=50, repeat=3)
    assert pool.load(pendulum, [3]) == (1, 67)
    pool.reset([2])
    for action in (0.5, -1):
        steps = step_pool(pool, [action])
        assert steps.reward[0] == pytest.approx(sum(stock.step(np.float32([2 * action]))[1] for _ in range(3)))
        assert (
            compute_mean_difference(steps.frame[0], stock.render().reshape(50, 10, 50, 10, 3).mean(axis=(1, 3))) < 0.1
        )
        snapshot = json.loads(json.dumps(pool.snapshot()))
        pool.load(pendulum, [3])
        pool.restore(snapshot)


def test_irreproducible_episode_is_truncated_with_warning_on_restore(pool):
    pool.load(make_test_scene(user_envs.IrreproducibleReset), [0])
    pool.reset()
    before = step_pool(pool, (1, 1, 1, 1))
    with pytest.warns(UserWarning, match="1 of 1 environments did not reproduce"):
        pool.restore(pool.snapshot())
    after = step_pool(pool, (1, 1, 1, 1))
    assert (after.reward[0], after.truncated[0], after.terminated[0], after.first_frame[0, 0, 0, 0]) == (0, 1, 0, 0)
    np.testing.assert_array_equal(after.frame, before.frame)
    assert step_pool(pool, (1, 1, 1, 1)).reward[0] == 48


@pytest.mark.parametrize("factory", [user_envs.InPlace, user_envs.InPlaceDict])
def test_in_place_changes_affect_neither_repeated_actions_nor_earlier_frames(pool, factory):
    pool.load(make_test_scene(factory, size=8, repeat=4), [0, 1])
    pool.reset()
    steps = step_pool(pool, [0.25], [0.5])
    assert steps.reward.tolist() == [2, 4]
    pool.reset([1])
    step_pool(pool, [0])
    snapshots = pool.snapshot()
    pool.restore(snapshots * 2)
    assert (step_pool(pool, [0], [0]).frame == 8).all()


def roll_out(pool, environment_count, step_count):
    """The rewards, (environment, step)."""
    return np.stack([step_pool(pool, *[(0, 0, 0, 0)] * environment_count).reward for _ in range(step_count)], axis=1)


SEEDED_ONCE = [
    user_envs.OwnGenerator,
    user_envs.OwnRandomState,
    user_envs.LazyGenerator,
    user_envs.GlobalNumpy,
    user_envs.GlobalPython,
    user_envs.ModuleGenerator,
]


@pytest.mark.parametrize("factory", SEEDED_ONCE)
def test_training_episodes_are_distinct_and_resume_exactly_with_a_constant_seed(pool, two_worker_pool, factory):
    seeds = [0, (0, 1), (0, 2)]
    pool.load(make_test_scene(factory, repeat=1), seeds)
    pool.reset()
    before = roll_out(pool, 3, 4)
    snapshots = json.loads(json.dumps(pool.snapshot()))
    after = roll_out(pool, 3, 5)
    assert len(np.unique(np.hstack([before, after]))) == 3 * 9

    two_worker_pool.load(make_test_scene(factory, repeat=1), seeds)
    two_worker_pool.reset()
    two_worker_pool.restore(snapshots)
    np.testing.assert_array_equal(roll_out(two_worker_pool, 3, 5), after)


@pytest.mark.parametrize("factory", [*SEEDED_ONCE, user_envs.OpaqueGenerator])
def test_evaluation_episodes_are_distinct_and_independent_of_the_worker_count(pool, two_worker_pool, factory):
    def evaluate_episodes(pool):
        pool.load(make_test_scene(factory, repeat=1), [42] * 3)
        rewards = []
        for episodes in ([1, 2, 3], [4, 5, 6]):
            pool.reset(episodes)
            rewards += roll_out(pool, 3, 3).tolist()
        return rewards

    rewards = evaluate_episodes(pool)
    assert len({tuple(episode) for episode in rewards}) == 6
    assert evaluate_episodes(two_worker_pool) == evaluate_episodes(pool) == rewards


@pytest.mark.parametrize(
    "task, message",
    [
        ("gymnasium/CartPole-v1", r"Discrete\(2\).*continuous"),
        (user_envs.MixedActions, "continuous"),
        (user_envs.IntegerActions, "continuous"),
        (user_envs.NoRenderMode, "rgb_array"),
        (user_envs.FloatFrames, r"float64 of shape \(6, 40, 3\).*uint8"),
        (user_envs.raise_os_error, "OSError: no license"),
        ("gymnasium/pendulum-v1", "Pendulum"),
        ("factory/no_such_module:make", "no_such_module.*PYTHONPATH"),
        ("factory/builtins:dict", "must return a gymnasium.Env"),
    ],
)
def test_unsupported_environment_is_rejected(pool, task, message):
    with pytest.raises(Refusal, match=message):
        pool.load(make_test_scene(task), [0])
        pool.reset()


@pytest.mark.parametrize(
    "factory", [lambda: None, functools.partial(user_envs.make_time_limited_env), user_envs.ActionSumEnv().render]
)
def test_unimportable_factory_is_rejected(factory):
    with pytest.raises(Refusal, match="top level"):
        Config(task=factory)


def test_script_without_main_guard_is_rejected_instead_of_recursing(tmp_path, monkeypatch):
    (tmp_path / "unguarded.py").write_text("from simgrl_jax.envs.rendering import renderer\nrenderer.find_renderer()\n")
    monkeypatch.syspath_prepend(tmp_path)
    with EnvPool(find_software_renderer(), 1) as pool, pytest.raises(Refusal, match="__main__"):
        pool.load(make_test_scene("factory/unguarded:make"), [0])


def test_documented_example_trains_and_evaluates(tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (runs.ROOT / "docs" / "environments.md").read_text(), re.DOTALL)
    (tmp_path / "chase.py").write_text(example)
    process = runs.start_process("chase.py", cwd=tmp_path)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert output.endswith("-seed0', trust_code=True) in this script\n")
    run_dir = tmp_path / "runs" / "factory_chase_make_env-simgrl-debug-procedural-seed0"
    (row,) = runs.read_log(run_dir, "evaluations")
    assert (row["task"], row["mode"], row["step"], len(row["successes"])) == ("factory/chase:make_env", "train", 200, 1)

    monkeypatch.syspath_prepend(tmp_path)
    assert evaluate(run_dir, episodes=1, trust_code=True)[0]["returns"] == row["returns"]
    with EnvPool(find_software_renderer(), 1) as pool:
        pool.load(make_test_scene(row["task"], size=48), [0])
        frame, mask = pool.reset()[0], pool.get_masks()[0]
    assert mask.sum() > 20 and frame[mask].max(axis=-1).min() > 100 > np.median(frame[~mask])
