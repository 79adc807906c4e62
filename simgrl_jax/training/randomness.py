"""A run's random streams. Each value is a function of the seed and a counter, so a checkpoint stores no generator."""

import enum

import jax
import numpy as np
from jax.typing import ArrayLike

from simgrl_jax.config.groups import ScheduleSettings


class Stream(enum.IntEnum):
    PARAMETERS = 0
    ACTIONS = 1
    UPDATES = 2
    OVERLAYS = 3
    WARMUP = 4
    PREPROCESSOR_FIT = 5
    PREPROCESSING = 6


def make_stream_key(seed: ArrayLike, stream: Stream) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), stream.value)


def get_training_seeds(seed: int, env_count: int) -> list[int | tuple[int, ...]]:
    """The first environment has the run's seed, as in the benchmark. The others' seeds differ from every run's."""
    return [seed, *((seed, index) for index in range(1, env_count))]


def sample_warmup_actions(
    schedule: ScheduleSettings, seed: int, vector_step: int, shape: tuple[int, int]
) -> np.ndarray:
    """The random actions of a vector step of the warm-up, with `shape` (E, A)."""
    generator = np.random.default_rng([seed, Stream.WARMUP, vector_step // schedule.warmup_hold])
    return (schedule.warmup_scale * generator.uniform(-1, 1, shape)).clip(-1, 1).astype(np.float32)
