"""Valid and invalid Gymnasium environments, in a module that workers can import."""

import itertools
import random

import gymnasium
import numpy as np
from gymnasium import spaces


class ActionSumEnv(gymnasium.Env):
    """The reward is the action's sum. A negative sum on step 5 terminates. Frames show the step and a random color."""

    render_mode = "rgb_array"
    action_space = spaces.Box(np.float32([[2, -np.inf], [-30, 5]]), np.float32([[4, np.inf], [0, np.inf]]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.color = 0, self.np_random.integers(256, size=2)
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.step_count += 1
        total = sum(np.sum(component) for component in (action.values() if isinstance(action, dict) else [action]))
        return 0, total, total < 0 and self.step_count == 5, False, {"is_success": self.step_count == 3}

    def render(self):
        frame = np.zeros((6, 40, 3), np.uint8)
        frame[:, :20] = self.step_count, *self.color
        return frame


def make_time_limited_env():
    return gymnasium.wrappers.TimeLimit(ActionSumEnv(), 7)


class IrreproducibleReset(ActionSumEnv):
    def __init__(self):
        self.reset_counter = itertools.count()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.color = 0, next(self.reset_counter)
        return 0, {}


class DictActions(ActionSumEnv):
    action_space = spaces.Dict(arm=spaces.Box(0, 10, (2,)), grip=spaces.Box(-3, 1, ()))


class MixedActions(ActionSumEnv):
    action_space = spaces.Dict(arm=spaces.Box(0, 10, (2,)), grip=spaces.Discrete(2))


class IntegerActions(ActionSumEnv):
    action_space = spaces.Box(0, 9, (2,), int)


class NoRenderMode(ActionSumEnv):
    render_mode = None


class FloatFrames(ActionSumEnv):
    def render(self):
        return super().render() / 255


class InPlace(ActionSumEnv):
    """Doubles its action in place, and renders into one buffer."""

    action_space = spaces.Box(-1, 1, (1,), np.float64)
    buffer = np.zeros((8, 8, 3), np.uint8)

    def step(self, action):
        while not isinstance(action, np.ndarray):
            action = action["arm"] if isinstance(action, dict) else action[0]
        action *= 2
        self.step_count += 1
        return 0, action.sum(), False, False, {}

    def render(self):
        self.buffer[:] = self.step_count
        return self.buffer


class InPlaceDict(InPlace):
    action_space = spaces.Dict(arm=spaces.Tuple([InPlace.action_space]))


class IgnoresSeed(ActionSumEnv):
    """Samples its initial state and its rewards from `sample`, which a subclass seeds only once."""

    def reset(self, *, seed=None, options=None):
        self.step_count, self.color = 0, (int(256 * self.sample()), int(256 * self.sample()))
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, self.sample(), False, self.step_count == 3, {}


class OwnGenerator(IgnoresSeed):
    def __init__(self):
        self.sample = np.random.default_rng(0).random


class OwnRandomState(IgnoresSeed):
    def __init__(self):
        state = np.random.RandomState(0)
        self.sample = lambda: abs(state.normal()) % 1


class LazyGenerator(IgnoresSeed):
    generator = None

    def sample(self):
        self.generator = self.generator or random.Random(0)
        return self.generator.random()


class GlobalNumpy(IgnoresSeed):
    def __init__(self):
        np.random.seed(0)

    def sample(self):
        return np.random.random()


class GlobalPython(IgnoresSeed):
    def __init__(self):
        random.seed(0)

    def sample(self):
        return random.random()


MODULE_GENERATOR = np.random.default_rng(0)


class ModuleGenerator(IgnoresSeed):
    def sample(self):
        return MODULE_GENERATOR.random()


class OpaqueGenerator(IgnoresSeed):
    """Implements its own random generator, as a native simulator does."""

    state = 1

    def sample(self):
        self.state = self.state * 48271 % (2**31 - 1)
        return self.state / 2**31


def raise_os_error():
    raise OSError("no license")
