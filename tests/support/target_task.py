"""A small pixel task that cannot be solved without reading the frames."""

import dataclasses

import gymnasium
import numpy as np
import optax

from simgrl_jax.agents.learners.sac import Sac

EPISODE_STEPS = 20


class TargetEnv(gymnasium.Env):
    """A bar appears at a random column in each step. The reward is 1 minus the action's distance from its position.

    Positions are uniform in [-0.8, 0.8], so the best constant action has an expected reward of 0.6.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.uniform(-0.8, 0.8), 0
        return 0, {}

    def step(self, action):
        reward = 1 - abs(float(action[0]) - self.position)
        self.position, self.step_count = self.np_random.uniform(-0.8, 0.8), self.step_count + 1
        return 0, reward, False, self.step_count == EPISODE_STEPS, {}

    def render(self):
        frame, column = np.zeros((24, 24, 3), np.uint8), round(12 + 10 * self.position)
        frame[:, column - 2 : column + 2] = 255, 128, 0
        return frame


def make_env():
    return TargetEnv()


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrozenActorSac(Sac):
    def make_actor_optimizer(self):
        return optax.chain(optax.scale(0.0), super().make_actor_optimizer())


def zero_actor_gradient(algorithm, settings):
    return dataclasses.replace(algorithm, learner=FrozenActorSac(**vars(algorithm.learner)))
