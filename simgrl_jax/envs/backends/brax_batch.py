"""The parent side of the Brax backend: MJX simulates the batch on JAX's default device, and the workers render it."""

import base64
import contextlib
import functools
import io
import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from simgrl_jax.envs.interface import EnvInfo, LoadRequest, Pose, Snapshot, StepResult, derive_episode_seeds
from simgrl_jax.envs.worker_group import WorkerGroup
from simgrl_jax.errors import Stop

with contextlib.redirect_stdout(io.StringIO()):  # MJX prints which of its optional backends are missing.
    from brax import envs

EPISODE_CONTROL_STEPS = 1000  # Brax's default episode length
_MATMUL_PRECISION = "highest"  # A GPU would otherwise round the factors of matrix products to 10 bits.


class _EpisodeState(NamedTuple):
    """An environment's state. A batch has a leading axis on every leaf."""

    state: Any  # a `brax.envs.State`
    number: jax.Array
    control_steps: jax.Array


class BraxBatch:
    """An `EnvironmentBatch`. Inactive environments stay in the batch and take no steps, to avoid recompilation."""

    def __init__(self, workers: WorkerGroup, requests: Sequence[LoadRequest]) -> None:
        scene, seeds = requests[0].scene, [request.seed for request in requests]
        self._workers, self._seeds = workers, seeds
        self._action_repeat, self._task_name = scene.action_repeat, scene.task.name
        workers.send_load(requests)  # The workers load while this process compiles.
        with _suppress_warnings():
            self._env = _get_brax_environment(scene.task.task)
            self._episodes = self._reset_episodes([0] * len(seeds))
        workers.receive_results()
        self.info = EnvInfo(self._env.action_size, math.ceil(EPISODE_CONTROL_STEPS / self._action_repeat))
        self._outcomes: list[tuple[float, bool, bool, int]] = []

    def reset(self, episodes: Sequence[int | None]) -> list[np.ndarray]:
        numbers = np.array(self._episodes.number) + 1
        numbers[: len(episodes)] = [requested or default for requested, default in zip(episodes, numbers, strict=False)]
        self._episodes = self._reset_episodes(numbers.tolist())
        return self._render_frames(len(episodes))

    def send(self, actions: np.ndarray) -> None:
        """Waits for the physics, but not for the frames."""
        active_count, inactive_count = len(actions), len(self._seeds) - len(actions)
        with _suppress_warnings():
            self._episodes, outcomes = _step_batch(
                self._env,
                self._episodes,
                np.pad(actions, [(0, inactive_count), (0, 0)]),
                np.repeat(np.array([self._action_repeat, 0], np.int32), [active_count, inactive_count]),
            )
        rewards, terminated, truncated, step_counts = jax.device_get(outcomes)
        poses = [[pose] for pose in self._get_poses(active_count)]
        if not (np.isfinite(rewards).all() and np.isfinite([pose.qpos for (pose,) in poses]).all()):
            raise Stop(f"The physics of {self._task_name} has become NaN or infinite.")
        if (ended := terminated | truncated).any():
            next_episodes = self._reset_episodes([number + 1 for number in self._episodes.number.tolist()])
            self._episodes = _select_episodes(ended, next_episodes, self._episodes)
            for env_poses, first_pose, has_ended in zip(poses, self._get_poses(active_count), ended, strict=False):
                env_poses += [first_pose] if has_ended else []
        self._outcomes = list(zip(rewards, terminated, truncated, step_counts, strict=True))
        self._workers.send_call("render_poses", [(each,) for each in poses])

    def receive(self) -> list[tuple[StepResult, np.ndarray | None]]:
        return [
            (StepResult(frame, *outcome), reset_frames[0] if reset_frames else None)
            for (frame, *reset_frames), outcome in zip(self._workers.receive_results(), self._outcomes, strict=False)
        ]

    def snapshot(self, environment_count: int) -> list[Snapshot]:
        """The complete state, because replaying an episode on a GPU is not bit-exact."""
        leaves = jax.tree.leaves(jax.device_get(self._episodes))
        compressed_states = (
            zlib.compress(b"".join(leaf[index].tobytes() for leaf in leaves)) for index in range(environment_count)
        )
        return [{"state": base64.b64encode(state).decode()} for state in compressed_states]

    def restore(self, snapshots: Sequence[Snapshot]) -> list[bool]:
        leaves, structure = jax.tree.flatten(jax.tree.map(np.array, self._episodes))
        layout = np.dtype([("", leaf.dtype, leaf.shape[1:]) for leaf in leaves])
        for index, snapshot in enumerate(snapshots):
            state = zlib.decompress(base64.b64decode(snapshot["state"]))
            if len(state) != layout.itemsize:
                raise Stop(
                    f"The saved state of {self._task_name} is from another version of Brax or MJX. Install that one."
                )
            record: Any = np.frombuffer(state, layout)[0]  # a field for each leaf
            for leaf, field in zip(leaves, record, strict=True):
                leaf[index] = field
        self._episodes = jax.tree.unflatten(structure, map(jnp.asarray, leaves))
        self._render_frames(len(snapshots))  # synchronizes the workers' pose and clip frame
        return [True] * len(snapshots)

    def _reset_episodes(self, numbers: list[int]) -> _EpisodeState:
        seeds = [derive_episode_seeds(seed, number)[0] for seed, number in zip(self._seeds, numbers, strict=True)]
        return _reset_batch(self._env, np.array(seeds, np.uint32), np.array(numbers, np.int32))

    def _get_poses(self, active_count: int) -> list[Pose]:
        state, numbers, control_steps = self._episodes
        columns = (array.tolist()[:active_count] for array in (numbers, control_steps, state.pipeline_state.qpos))
        return [
            Pose(number, math.ceil(steps / self._action_repeat), qpos)
            for number, steps, qpos in zip(*columns, strict=True)
        ]

    def _render_frames(self, active_count: int) -> list[np.ndarray]:
        arguments = [([pose],) for pose in self._get_poses(active_count)]
        return [frame for (frame,) in self._workers.call_method("render_poses", arguments)]


@contextlib.contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppresses the deprecation warnings of Brax, its models and MJX, on which a user cannot act."""
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)  # The default handler also writes a log file.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"brax\.|mujoco\.mjx\.")
            yield
    finally:
        mujoco.set_mju_user_warning(handler)


@functools.cache  # The jitted functions below are compiled for each environment object.
def _get_brax_environment(name: str) -> envs.Env:
    env = envs.get_environment(name, backend="mjx")
    env.reset, env.step = jax.jit(env.reset), jax.jit(env.step)  # so that batches of all sizes share one trace
    return env


@functools.partial(jax.jit, static_argnums=0)
def _reset_batch(env: envs.Env, seeds: jax.Array, numbers: jax.Array) -> _EpisodeState:
    with jax.default_matmul_precision(_MATMUL_PRECISION):
        return _EpisodeState(jax.vmap(env.reset)(jax.vmap(jax.random.PRNGKey)(seeds)), numbers, jnp.zeros_like(numbers))


@functools.partial(jax.jit, static_argnums=0)
def _step_batch(
    env: envs.Env, episodes: _EpisodeState, actions: jax.Array, repeats: jax.Array
) -> tuple[_EpisodeState, tuple[jax.Array, ...]]:
    """Applies each of the (E, A) `actions` `repeats` times, or until its episode ends.

    Returns the new states, and (E,) arrays of reward, terminated, truncated and control steps taken.
    """

    def step_environment(
        episode: _EpisodeState, action: jax.Array, repeat: jax.Array
    ) -> tuple[_EpisodeState, tuple[jax.Array, ...]]:
        max_steps = jnp.minimum(repeat, EPISODE_CONTROL_STEPS - episode.control_steps)

        def should_continue(carry: tuple[Any, jax.Array, jax.Array]) -> jax.Array:
            state, _, step_count = carry
            return (step_count < max_steps) & (state.done == 0)

        def run_control_step(carry: tuple[Any, jax.Array, jax.Array]) -> tuple[Any, jax.Array, jax.Array]:
            state, reward, step_count = carry
            # Brax's step returns some weakly typed leaves, which would cause a recompilation.
            state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), env.step(state, action))
            return state, reward + state.reward, step_count + 1

        state, reward, step_count = jax.lax.while_loop(
            should_continue, run_control_step, (episode.state, jnp.float32(0), jnp.int32(0))
        )
        episode, terminated = _EpisodeState(state, episode.number, episode.control_steps + step_count), state.done != 0
        return episode, (reward, terminated, ~terminated & (episode.control_steps >= EPISODE_CONTROL_STEPS), step_count)

    with jax.default_matmul_precision(_MATMUL_PRECISION):
        return jax.vmap(step_environment)(episodes, actions, repeats)


@jax.jit
@jax.vmap
def _select_episodes(condition: jax.Array, if_true: _EpisodeState, if_false: _EpisodeState) -> _EpisodeState:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)
