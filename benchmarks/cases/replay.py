"""Insertion and sampling, whose cost should be independent of the capacity."""

import functools
import itertools
from pathlib import Path

import jax
import numpy as np

from benchmarks.cases import Cases
from benchmarks.timing import sample_seconds
from simgrl_jax.replay import buffer

ENV_COUNT = 16


def _time_buffer(capacity: int) -> Cases:
    frames, flags = (
        np.random.default_rng(0).integers(0, 256, (ENV_COUNT, 84, 84, 3), np.uint8),
        np.zeros(ENV_COUNT, bool),
    )
    transitions = buffer.TransitionBatch(
        np.zeros((ENV_COUNT, 6), np.float32), frames, np.zeros(ENV_COUNT, np.float32), flags, flags, frames
    )
    replay = jax.jit(
        functools.partial(buffer.create_buffer, capacity=capacity, stack_size=3, action_size=6, episode_steps=250)
    )(frames)
    insert_compiled = jax.jit(buffer.insert_transitions, donate_argnums=0)

    @jax.jit
    def sample_batch(seed: int, replay: buffer.ReplayBufferState) -> buffer.Batch:
        return buffer.sample_batch(jax.random.key(seed), replay, 128, discount=0.99)

    def insert_transitions() -> None:
        nonlocal replay
        replay = jax.block_until_ready(insert_compiled(replay, transitions))

    for _ in range(capacity // ENV_COUNT):
        insert_transitions()
    seeds, size = itertools.count(), f"{capacity:,} frames"
    yield f"replay: insert {ENV_COUNT} frames from the host", size, sample_seconds(insert_transitions)
    yield "replay: sample 128", size, sample_seconds(lambda: jax.block_until_ready(sample_batch(next(seeds), replay)))


def generate_cases(scratch_directory: Path) -> Cases:
    yield from _time_buffer(5000)
    yield from _time_buffer(500_000)
