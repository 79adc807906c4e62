"""The interface between the pool and a backend's environments."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from simgrl_jax.config.tasks import Task
from simgrl_jax.envs.modes import Mode, Seed
from simgrl_jax.user_code.script import ScriptState

Snapshot = dict[str, Any]


def derive_episode_seeds(seed: Seed, episode: int, count: int = 1) -> list[int]:
    """`count` independent 32-bit seeds for one episode of the environment with `seed`."""
    return np.random.SeedSequence(seed, spawn_key=[episode]).generate_state(count).tolist()


@dataclasses.dataclass(frozen=True)
class Scene:
    """The configuration of an environment's dynamics and rendering, without its seed.

    The `quality` "stock" is dm_control's default. "fast" has a smaller shadow map and distracting skybox, and "coarse"
    also tessellates round geoms with fewer triangles. All keep multisampling.
    """

    task: Task
    mode: Mode
    frame_size: int
    action_repeat: int
    quality: Literal["stock", "fast", "coarse"]


class LoadRequest(NamedTuple):
    """What a backend needs to construct one environment. Those of one pool share `scene` and `script`."""

    scene: Scene
    seed: Seed
    copy_index: int  # among the pool's environments with the same `seed`
    script: ScriptState  # the user's code, for a backend that runs it


class EnvInfo(NamedTuple):
    action_size: int
    episode_steps: int  # Agent steps until the time limit.


class StepResult(NamedTuple):
    """The result of one agent step."""

    frame: np.ndarray  # uint8 (H, W, 3)
    reward: float
    terminated: bool  # The episode reached a terminal state, whose value must not be bootstrapped.
    truncated: bool  # The episode reached the time limit.
    simulator_steps: int
    success: float = math.nan  # 1 if the step met the success criterion, else 0. NaN for a task without one.


class Pose(NamedTuple):
    """A state that the parent process simulated and that a worker renders."""

    episode: int
    agent_steps: int  # since the start of the episode
    qpos: list[float]


class Environment(abc.ABC):
    """One simulation in a worker. Its seed determines its sequence of episodes."""

    @abc.abstractmethod
    def get_info(self) -> EnvInfo: ...

    @abc.abstractmethod
    def reset(self, episode: int | None = None) -> np.ndarray:
        """Starts `episode`, counted from 1, or by default the next one. Returns its first frame, uint8 (H, W, 3)."""

    @abc.abstractmethod
    def step(self, action: np.ndarray) -> StepResult:
        """Applies a float32 (A,) `action` in [-1, 1] for the action repeat, or until the episode ends."""

    @abc.abstractmethod
    def render_mask(self) -> np.ndarray:
        """The object mask of the last frame, bool (H, W). Raises `Refusal` if the simulator has no segmentation."""

    @abc.abstractmethod
    def snapshot(self) -> Snapshot:
        """The state, as a JSON value."""

    @abc.abstractmethod
    def restore(self, snapshot: Snapshot) -> bool:
        """Restores the `snapshot` of an environment with the same scene and seed, so that later steps are identical.

        Returns False on failure. The next step then truncates the episode.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the simulator and its rendering context."""

    def step_with_autoreset(self, action: Sequence[float]) -> tuple[StepResult, np.ndarray | None]:
        """The result of `step`, and the first frame of the next episode if the step ended one."""
        result = self.step(np.array(action, np.float32))
        return result, self.reset() if result.terminated or result.truncated else None
