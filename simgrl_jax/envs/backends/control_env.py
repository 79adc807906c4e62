"""The base of the backends that dm_control simulates. Set `Renderer.get_worker_environment` before importing it."""

import abc
import math

import numpy as np
from dm_control.rl import control

from simgrl_jax.envs.backends.actions import ActionRange
from simgrl_jax.envs.interface import EnvInfo, Environment, Scene, Snapshot, StepResult
from simgrl_jax.envs.modes import Seed
from simgrl_jax.envs.rendering.scene_renderer import SceneRenderer

DEFAULT_STEP_LIMIT = 1000


class ControlEnv(Environment):
    """A dm_control simulation. Like its GL context, it must be used only on the thread that constructed it."""

    def __init__(self, scene: Scene, seed: Seed) -> None:
        self._action_repeat = scene.action_repeat
        self._rng = np.random.RandomState(seed)
        self._simulation = self._load_simulation(scene, self._rng)
        self.physics = self._simulation.physics
        self._scene_renderer = SceneRenderer(self.physics, scene, seed)

        time_limit = self._simulation._step_limit  # dm_control has no public accessor.
        self._step_limit = math.ceil(time_limit) if math.isfinite(time_limit) else DEFAULT_STEP_LIMIT
        bounds = self._simulation.action_spec()
        self._action_range = ActionRange(bounds.minimum, bounds.maximum)

        self._initial_random_state = self._episode_random_state = self._rng.get_state()
        self._episode = 0
        self._control_steps = 0
        self._actions: list[list[float]] = []

    def get_info(self) -> EnvInfo:
        return EnvInfo(self._action_range.size, math.ceil(self._step_limit / self._action_repeat))

    def reset(self, episode: int | None = None) -> np.ndarray:
        if episode is None:
            episode = self._episode + 1
        if episode <= self._episode:
            self._rng.set_state(self._initial_random_state)
            self._episode = 0
        # A reset consumes a variable number of random values, so reaching `episode` requires every earlier reset.
        while self._episode < episode:
            self._start_next_episode()
        self._scene_renderer.start_episode(episode)
        return self._scene_renderer.render()

    def step(self, action: np.ndarray) -> StepResult:
        outcome = self._simulate_action(action)
        return StepResult(self._scene_renderer.render(self._control_steps), *outcome)

    def render_mask(self) -> np.ndarray:
        return self._scene_renderer.render_mask(self._control_steps)

    def snapshot(self) -> Snapshot:
        """The episode's initial random state and its actions. Positions and velocities are not the complete state."""
        return {
            "episode": self._episode,
            "random_state": [np.asarray(part).tolist() for part in self._episode_random_state],
            "actions": list(self._actions),
        }

    def restore(self, snapshot: Snapshot) -> bool:
        """Replays the episode of a snapshot, without rendering."""
        self._rng.set_state(tuple(snapshot["random_state"]))
        self._episode = max(snapshot["episode"] - 1, 0)
        if snapshot["episode"]:
            self._start_next_episode()
            self._scene_renderer.start_episode(self._episode, next_frame=len(snapshot["actions"]) + 1)
        for action in snapshot["actions"]:
            self._simulate_action(np.array(action))
        return True

    def close(self) -> None:
        self._scene_renderer.close()

    @abc.abstractmethod
    def _load_simulation(self, scene: Scene, rng: np.random.RandomState) -> control.Environment:
        """Constructs the dm_control environment of `scene`, which must sample only from `rng`."""

    def _get_success(self) -> float:
        """`StepResult.success` for the current state."""
        return math.nan

    def _start_next_episode(self) -> None:
        self._episode_random_state = self._rng.get_state()
        self._simulation.reset()
        self._episode += 1
        self._control_steps = 0
        self._actions = []

    def _simulate_action(self, action: np.ndarray) -> tuple[float, bool, bool, int, float]:
        self._actions.append(action.tolist())
        scaled_action = self._action_range(action)
        initial_steps, reward, success = self._control_steps, 0.0, math.nan
        terminated = truncated = False
        while not (terminated or truncated) and self._control_steps < initial_steps + self._action_repeat:
            time_step = self._simulation.step(scaled_action)
            self._control_steps += 1
            reward += float(time_step.reward)
            success = np.fmax(success, self._get_success())
            terminated = bool(time_step.discount == 0)
            truncated = not terminated and self._control_steps >= self._step_limit
        return reward, terminated, truncated, self._control_steps - initial_steps, success
