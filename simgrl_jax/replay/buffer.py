"""Two ring buffers: one of frames, and one of transitions that refer to frames by number.

Frames are numbered in order of arrival, and frame `n` is in slot `n % slots`. A row of transitions has one per
environment, and vector step `t` is in row `t % rows`. All functions are pure; under `jit` with the buffer donated, they
work in place.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class Batch(NamedTuple):
    """Samples that each span N = `n_step` steps, or fewer."""

    observation: jax.Array  # [B, T, H, W, C] uint8, oldest frame first
    action: jax.Array  # [B, A], the first of `actions`
    reward: jax.Array  # [B], the discounted sum over the sample's steps
    discount: jax.Array  # [B], the weight of the value of `next_observation`: 0 after a termination
    next_observation: jax.Array
    actions: jax.Array  # [B, N, A], from `observation` to `next_observation`, then zeros
    step_count: jax.Array  # [B] int32 in 1..N: how many of `actions` were taken


class TransitionBatch(NamedTuple):
    """One step in each of E environments."""

    action: ArrayLike  # [E, A]
    frame: ArrayLike  # [E, H, W, C] uint8; at an episode's end, its last frame
    reward: ArrayLike  # [E]
    terminated: ArrayLike  # [E]
    truncated: ArrayLike  # [E]
    first_frame: ArrayLike  # [E, H, W, C]; the next episode's first frame, read only where one ended


class ReplayMetadata(NamedTuple):
    """Everything but the pixels."""

    frame_numbers: jax.Array  # [rows, E, T + 1]: the observation's frames, then the next frame
    action: jax.Array  # [rows, E, A]
    reward: jax.Array  # [rows, E]
    terminated: jax.Array  # [rows, E]
    ended: jax.Array  # [rows, E], by termination or truncation
    current_frame_numbers: jax.Array  # [E, T]: the observations for the next action
    frame_count: jax.Array  # frames ever written
    oldest_step: jax.Array  # the first vector step of which nothing is overwritten
    step_count: jax.Array  # vector steps ever written


class ReplayBufferState(NamedTuple):
    frames: jax.Array  # [slots, H, W, C] uint8
    metadata: ReplayMetadata


def compute_buffer_sizes(capacity: int, env_count: int, stack_size: int, episode_steps: int) -> tuple[int, int]:
    """The rows and frame slots that hold `capacity` transitions, when episodes last `episode_steps`.

    Shorter episodes add more first frames, so the oldest transitions are overwritten early.
    """
    row_count = math.ceil(capacity / env_count)
    first_frame_count = math.ceil((row_count + stack_size) / episode_steps)
    # A vector step adds at most two frames per environment, so the newest row always fits.
    return row_count, env_count * max(row_count + stack_size + first_frame_count, 2 * (stack_size + 1))


def create_buffer(
    first_frames: jax.Array, *, capacity: int, stack_size: int, action_size: int, episode_steps: int
) -> ReplayBufferState:
    """An empty buffer for environments that were reset to `first_frames`, [E, H, W, C] uint8."""
    env_count = len(first_frames)
    if capacity < stack_size:
        raise ValueError(f"capacity must be at least stack_size {stack_size}, but is {capacity}")
    row_count, slot_count = compute_buffer_sizes(capacity, env_count, stack_size, episode_steps)
    metadata = ReplayMetadata(
        frame_numbers=jnp.zeros((row_count, env_count, stack_size + 1), jnp.int32),
        action=jnp.zeros((row_count, env_count, action_size), jnp.float32),
        reward=jnp.zeros((row_count, env_count), jnp.float32),
        terminated=jnp.zeros((row_count, env_count), bool),
        ended=jnp.zeros((row_count, env_count), bool),
        current_frame_numbers=jnp.tile(jnp.arange(env_count, dtype=jnp.int32)[:, None], stack_size),
        frame_count=jnp.int32(env_count),
        oldest_step=jnp.int32(0),
        step_count=jnp.int32(0),
    )
    frames = jnp.zeros((slot_count, *first_frames.shape[1:]), jnp.uint8)
    return ReplayBufferState(write_frames(frames, jnp.arange(env_count), first_frames), metadata)


def read_frames(frames: jax.Array, numbers: jax.Array) -> jax.Array:
    """The frames with these numbers, as [*numbers.shape, H, W, C]."""
    return frames.at[numbers % len(frames)].get(mode="promise_in_bounds")


def write_frames(frames: jax.Array, numbers: jax.Array, values: ArrayLike) -> jax.Array:
    """Stores [N, H, W, C] `values` under [N] `numbers`, skipping those that are negative."""
    return frames.at[jnp.where(numbers < 0, len(frames), numbers % len(frames))].set(values, mode="drop")


def insert_transitions(replay: ReplayBufferState, transitions: TransitionBatch) -> ReplayBufferState:
    """Adds one transition for each environment."""
    metadata = replay.metadata
    row_count, env_count, _ = metadata.frame_numbers.shape
    ended = jnp.logical_or(transitions.terminated, transitions.truncated)
    numbers = metadata.frame_count + jnp.arange(env_count)
    first_numbers = jnp.where(ended, metadata.frame_count + env_count + jnp.cumsum(ended) - 1, -1)
    frames = write_frames(
        replay.frames,
        jnp.concatenate([numbers, first_numbers]),
        jnp.concatenate([jnp.asarray(transitions.frame), jnp.asarray(transitions.first_frame)]),
    )
    window = jnp.concatenate([metadata.current_frame_numbers, numbers[:, None]], axis=1)
    row = metadata.step_count % row_count
    metadata = ReplayMetadata(
        frame_numbers=metadata.frame_numbers.at[row].set(window),
        action=metadata.action.at[row].set(transitions.action),
        reward=metadata.reward.at[row].set(transitions.reward),
        terminated=metadata.terminated.at[row].set(transitions.terminated),
        ended=metadata.ended.at[row].set(ended),
        current_frame_numbers=jnp.where(ended[:, None], first_numbers[:, None], window[:, 1:]),
        frame_count=metadata.frame_count + env_count + ended.sum(),
        oldest_step=jnp.maximum(metadata.oldest_step, metadata.step_count + 1 - row_count),
        step_count=metadata.step_count + 1,
    )
    # One insertion overwrites the frames of at most three vector steps, and T rows refer to each frame.
    steps = metadata.oldest_step + jnp.arange(metadata.current_frame_numbers.shape[1] + 3)
    oldest_frames = metadata.frame_numbers[steps % row_count, :, 0].min(axis=1)
    overwritten = (steps < metadata.step_count) & (oldest_frames < metadata.frame_count - len(frames))
    return ReplayBufferState(frames, metadata._replace(oldest_step=metadata.oldest_step + overwritten.sum()))


def grow_metadata(metadata: ReplayMetadata, row_count: int) -> ReplayMetadata:
    """The same transitions in `row_count` rows, which must be at least as many as before. Takes NumPy arrays."""
    old_row_count, step_count = len(metadata.reward), int(metadata.step_count)
    steps = np.arange(max(0, step_count - old_row_count), step_count)

    def grow_array(array: np.ndarray) -> np.ndarray:
        grown = np.zeros((row_count, *array.shape[1:]), array.dtype)
        grown[steps % row_count] = array[steps % old_row_count]
        return grown

    row_fields = ("frame_numbers", "action", "reward", "terminated", "ended")
    grown_fields: dict[str, Any] = {name: grow_array(getattr(metadata, name)) for name in row_fields}
    return metadata._replace(**grown_fields)


def count_transitions(replay: ReplayBufferState) -> jax.Array:
    """How many transitions can be sampled."""
    metadata = replay.metadata
    return (metadata.step_count - metadata.oldest_step) * len(metadata.current_frame_numbers)


def get_observations(replay: ReplayBufferState) -> jax.Array:
    """The [E, T, H, W, C] observations for the next action."""
    return read_frames(replay.frames, replay.metadata.current_frame_numbers)


def sample_batch(
    key: jax.Array, replay: ReplayBufferState, batch_size: int, *, discount: float, n_step: int = 1
) -> Batch:
    """Samples transitions uniformly, with replacement.

    Each spans `n_step` steps, or fewer where its episode or the buffer ends first. An empty buffer raises
    `ValueError`; under `jit`, where nothing can be raised, its rewards are NaN, which stops a run.
    """
    metadata, count = replay.metadata, count_transitions(replay)
    if not isinstance(count, jax.core.Tracer) and count == 0:
        raise ValueError("cannot sample from an empty replay buffer")
    row_count, env_count, _ = metadata.frame_numbers.shape
    offset, env = jnp.divmod(jax.random.randint(key, (batch_size, 1), 0, count), env_count)
    steps = metadata.oldest_step + offset + jnp.arange(n_step)  # [B, n_step]
    rows = steps % row_count
    ended = metadata.ended[rows, env]
    is_taken = (steps < metadata.step_count) & (jnp.cumsum(ended, axis=1) == ended)
    reward = jnp.sum(metadata.reward[rows, env] * discount ** jnp.arange(n_step), axis=1, where=is_taken)
    step_count = is_taken.sum(axis=1)
    first, last = (rows[:, 0], env[:, 0]), ((steps[:, 0] + step_count - 1) % row_count, env[:, 0])
    return Batch(
        observation=read_frames(replay.frames, metadata.frame_numbers[first][:, :-1]),
        action=metadata.action[first],
        reward=jnp.where(count > 0, reward, jnp.nan),
        discount=jnp.where(metadata.terminated[last], 0, discount**step_count),
        next_observation=read_frames(replay.frames, metadata.frame_numbers[last][:, 1:]),
        actions=jnp.where(is_taken[..., None], metadata.action[rows, env], 0),
        step_count=step_count,
    )
