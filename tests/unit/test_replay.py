"""Compares the replay buffer with a list of all transitions."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from simgrl_jax.replay import buffer

insert_transitions = jax.jit(buffer.insert_transitions, donate_argnums=0)
sample_batch = jax.jit(buffer.sample_batch, static_argnames=("batch_size", "discount", "n_step"))
DISCOUNT = 0.9


class Transition(NamedTuple):
    label: tuple[int, int, int]  # of the observation's newest frame
    action: tuple[int, int]
    reward: float
    terminated: bool
    truncated: bool


class ReferenceReplay:
    """Generates episodes and stores every transition.

    A frame is one pixel, (environment, episode, time). An action is (vector step, environment) + 1, so it identifies
    its transition and differs from zero padding.
    """

    def __init__(self, env_count, stack_size, episode_steps, termination_rate, seed):
        self.rng, self.stack_size = np.random.default_rng(seed), stack_size
        self.episode_steps, self.termination_rate = episode_steps, termination_rate
        self.labels = [(env, 0, 0) for env in range(env_count)]
        self.rows = []

    @staticmethod
    def make_frames(labels):
        return np.array(labels, np.uint8)[:, None, None, :]

    def create_buffer(self, capacity):
        sizes = {"stack_size": self.stack_size, "action_size": 2, "episode_steps": self.episode_steps}
        return buffer.create_buffer(self.make_frames(self.labels), capacity=capacity, **sizes)

    def get_observation(self, env, episode, time):
        return [(env, episode, max(0, time - age)) for age in reversed(range(self.stack_size))]

    def run_vector_step(self):
        row, next_labels = [], []
        for env, episode, time in self.labels:
            terminated = self.rng.random() < self.termination_rate
            truncated = not terminated and time + 1 == self.episode_steps
            action, reward = (len(self.rows) + 1, env + 1), np.float32(self.rng.random())
            row.append(Transition((env, episode, time), action, reward, terminated, truncated))
            next_labels.append((env, episode, time + 1))
            self.labels[env] = (env, episode + 1, 0) if terminated or truncated else next_labels[-1]
        self.rows.append(row)
        _, actions, rewards, terminated, truncated = map(np.array, zip(*row, strict=True))
        first_frames = np.where((terminated | truncated)[:, None, None, None], self.make_frames(self.labels), 255)
        frames = self.make_frames(next_labels)
        return buffer.TransitionBatch(np.float32(actions), frames, rewards, terminated, truncated, first_frames)

    def get_sample(self, step, env, n_step):
        """The unbatched sample that begins at vector step `step` of environment `env`."""
        reward, discount, actions = 0.0, 1.0, []
        for row in self.rows[step : step + n_step]:
            last = row[env]
            reward, discount = reward + discount * last.reward, 0.0 if last.terminated else discount * DISCOUNT
            actions.append(last.action)
            if last.terminated or last.truncated:
                break
        _, episode, time = last.label
        return buffer.Batch(
            observation=self.get_observation(*self.rows[step][env].label),
            action=actions[0],
            reward=reward,
            discount=discount,
            next_observation=self.get_observation(env, episode, time + 1),
            actions=actions + [(0, 0)] * (n_step - len(actions)),
            step_count=len(actions),
        )


def sample_parameters(seed):
    rng = np.random.default_rng(seed)
    env_count, stack_size, episode_steps, n_step, row_count = rng.integers(1, [6, 5, 12, 6, 7]).tolist()
    return env_count, stack_size, episode_steps, n_step, rng.choice([0, 0.2]), env_count * (stack_size + row_count)


@pytest.mark.parametrize(
    ("env_count", "stack_size", "episode_steps", "n_step", "termination_rate", "capacity"),
    [
        (1, 3, 5, 1, 0, 12),
        (3, 3, 4, 3, 0, 30),
        (2, 1, 1, 2, 0, 8),
        (2, 4, 2, 1, 0, 18),
        (3, 3, 50, 3, 0.3, 36),
        (4, 2, 50, 2, 0.9, 40),
        (1, 3, 50, 1, 0.5, 3),
        *map(sample_parameters, range(6)),
    ],
)
def test_every_sample_equals_reference_across_wraparounds(
    env_count, stack_size, episode_steps, n_step, termination_rate, capacity
):
    reference = ReferenceReplay(env_count, stack_size, episode_steps, termination_rate, seed=capacity)
    replay, max_row_count = reference.create_buffer(capacity), capacity // env_count
    for step_count in range(1, 5 * max_row_count + 20):
        replay = insert_transitions(replay, reference.run_vector_step())
        key = jax.random.key(step_count)
        batch = jax.device_get(sample_batch(key, replay, batch_size=1024, discount=DISCOUNT, n_step=n_step))
        positions, indices = np.unique(batch.action.astype(int) - 1, axis=0, return_index=True)
        row_count = int(buffer.count_transitions(replay)) // env_count
        assert row_count == min(step_count, max_row_count) or (termination_rate and 0 < row_count <= max_row_count)
        stored_steps = range(step_count - row_count, step_count)
        assert positions.tolist() == [[step, env] for step in stored_steps for env in range(env_count)]

        samples = [reference.get_sample(step, env, n_step) for step, env in positions]
        expected = buffer.Batch(*map(np.array, zip(*samples, strict=True)))
        np.testing.assert_array_equal(batch.observation[indices, :, 0, 0], expected.observation)
        np.testing.assert_array_equal(batch.next_observation[indices, :, 0, 0], expected.next_observation)
        np.testing.assert_array_equal(batch.actions[indices], np.float32(expected.actions), strict=True)
        np.testing.assert_array_equal(batch.step_count[indices], np.int32(expected.step_count), strict=True)
        np.testing.assert_allclose(batch.reward[indices], expected.reward, rtol=1e-5)
        np.testing.assert_allclose(batch.discount[indices], expected.discount, rtol=1e-5)
        observations = [reference.get_observation(*label) for label in reference.labels]
        np.testing.assert_array_equal(np.asarray(buffer.get_observations(replay))[:, :, 0, 0], observations)


def test_empty_buffer_raises_or_returns_nan_rewards_under_jit():
    replay = ReferenceReplay(2, 3, 5, 0, 0).create_buffer(10)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample_batch(jax.random.key(0), replay, 4, discount=DISCOUNT)
    assert np.isnan(sample_batch(jax.random.key(0), replay, batch_size=4, discount=DISCOUNT).reward).all()


def test_capacity_below_stack_size_is_rejected():
    with pytest.raises(ValueError, match="capacity"):
        ReferenceReplay(1, 3, 5, 0, 0).create_buffer(2)
