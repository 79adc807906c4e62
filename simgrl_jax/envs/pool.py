"""A pool of environments in worker processes, which simulate and render concurrently with the parent."""

import pkgutil
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from simgrl_jax.envs.backends.registry import get_backend
from simgrl_jax.envs.batch import EnvironmentBatch
from simgrl_jax.envs.interface import EnvInfo, LoadRequest, Scene, Snapshot
from simgrl_jax.envs.modes import Seed
from simgrl_jax.envs.rendering.renderer import Renderer
from simgrl_jax.envs.worker_group import WorkerGroup
from simgrl_jax.errors import Stop
from simgrl_jax.user_code.script import ScriptState, call_with_script, capture_script

__all__ = ["BatchedStepResult", "EnvInfo", "EnvPool", "Scene"]


class BatchedStepResult(NamedTuple):
    """One agent step of each of E environments. The caller owns the arrays."""

    frame: np.ndarray  # uint8 (E, H, W, 3): the frame after the action, also at an episode's end.
    reward: np.ndarray  # float32 (E,)
    terminated: np.ndarray  # bool (E,): the episode reached a terminal state.
    truncated: np.ndarray  # bool (E,): the episode reached the time limit.
    first_frame: np.ndarray  # uint8 (E, H, W, 3): where an episode ended, the start of the next. Zeros elsewhere.
    simulator_steps: np.ndarray  # int (E,): the control steps executed.
    success: np.ndarray  # float (E,): 1 where the step met the success criterion, else 0. NaN for a task without one.


class EnvPool:
    """Steps environments in parallel. Environment i runs in worker i mod `worker_count`, which never affects a result.

    The pool raises `Stop` if a worker exits, raises, or does not respond for `timeout` seconds. The constructor does
    not wait for the workers, so construct the pool early to overlap their startup with other work.
    """

    def __init__(self, renderer: Renderer, worker_count: int, timeout: float = 120) -> None:
        self._workers = WorkerGroup(renderer, worker_count, timeout)
        self._batch: EnvironmentBatch
        self._loaded_count = self._active_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def process_ids(self) -> list[int]:
        return self._workers.process_ids

    def load(self, scene: Scene, seeds: Sequence[Seed]) -> EnvInfo:
        """Replaces the environments by a new one for each seed."""
        self._loaded_count = self._active_count = 0
        batch_class: type[EnvironmentBatch] = pkgutil.resolve_name(get_backend(scene.task).batch_class)

        def load_batch(script: ScriptState) -> EnvironmentBatch:
            requests = [LoadRequest(scene, seed, seeds[:index].count(seed), script) for index, seed in enumerate(seeds)]
            return batch_class(self._workers, requests)

        self._batch = call_with_script(load_batch, capture_script(scene.task))
        self._loaded_count = self._active_count = len(seeds)
        return self._batch.info

    def reset(self, episodes: Sequence[int] | None = None) -> np.ndarray:
        """Starts the next episode in every environment, and returns the first frames, uint8 (E, H, W, 3).

        With `episodes`, environment i starts episode `episodes[i]` of its seed, counted from 1, as if it had been
        reset that many times. Only those environments are then active, and E is their number.
        """
        if episodes is not None and not (0 < len(episodes) <= self._loaded_count and min(episodes) >= 1):
            raise ValueError(
                f"episodes must hold 1 to {self._loaded_count} episode numbers >= 1, not {list(episodes)}."
            )
        episode_numbers = [None] * self._loaded_count if episodes is None else list(episodes)
        self._active_count = len(episode_numbers)
        return np.stack(self._batch.reset(episode_numbers))

    def send(self, actions: np.ndarray) -> None:
        """Starts a step with float32 (E, A) actions in [-1, 1], and returns without waiting for the workers."""
        actions = np.asarray(actions, np.float32)
        if actions.shape != (shape := (self._active_count, self._batch.info.action_size)):
            raise ValueError(f"actions must have shape {shape}, not {actions.shape}.")
        if not np.isfinite(actions).all():
            raise Stop("An action is NaN or infinite.")
        self._batch.send(actions)

    def receive(self) -> BatchedStepResult:
        """Waits for the step that `send` started. An episode that ends is reset automatically."""
        steps, first_frames = zip(*self._batch.receive(), strict=True)
        frames, rewards, terminated, truncated, simulator_steps, success = map(np.array, zip(*steps, strict=True))
        first_frame = np.zeros_like(frames)
        for index in np.flatnonzero(terminated | truncated):
            first_frame[index] = first_frames[index]
        return BatchedStepResult(
            frames, rewards.astype(np.float32), terminated, truncated, first_frame, simulator_steps, success
        )

    def get_masks(self) -> np.ndarray:
        """The object mask of each active environment, bool (E, H, W), from the simulator's segmentation.

        It matches the last frame, which is `BatchedStepResult.first_frame` where an episode has just ended. Raises
        `Refusal` for an environment without segmentation.
        """
        return np.stack(self._workers.call_method("render_mask", [()] * self._active_count))

    def snapshot(self) -> list[Snapshot]:
        """The state of the active environments, as a JSON value."""
        return self._batch.snapshot(self._active_count)

    def restore(self, snapshot: Sequence[Snapshot]) -> None:
        """Restores `snapshot`, after `load` with the same scene and seeds. Warns if an episode is not reproducible."""
        if not 0 < len(snapshot) <= self._loaded_count:
            raise ValueError(f"The snapshot holds {len(snapshot)} environments, and {self._loaded_count} are loaded.")
        self._active_count = len(snapshot)
        if failure_count := self._batch.restore(snapshot).count(False):
            warnings.warn(
                f"{failure_count} of {len(snapshot)} environments did not reproduce their episode from its seed and "
                "actions. Those episodes are truncated, and new ones start.",
                stacklevel=1,
            )

    def close(self) -> None:
        self._workers.close()
