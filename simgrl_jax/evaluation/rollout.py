"""The rollout of a batch of episodes, which scores, recordings and saliency share."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from simgrl_jax.envs.pool import BatchedStepResult, EnvPool
from simgrl_jax.errors import Stop

EVALUATION_SEED_OFFSET = 42  # DMControl-GB's
EPISODE_BATCH_SIZE = 16  # fixed, so that no result depends on the number of workers


class RolloutStep(NamedTuple):
    """One step of E episodes. The values of an episode that has already ended are meaningless."""

    actions: np.ndarray  # (E, A)
    result: BatchedStepResult
    was_active: np.ndarray  # bool (E,): this step belongs to the episode
    is_active: np.ndarray  # bool (E,): the episode continues after it


def split_episodes(episode_count: int, batch_size: int) -> list[range]:
    """Episodes 1 to `episode_count`, in batches of at most `batch_size`."""
    episodes = range(1, episode_count + 1)
    return [episodes[start : start + batch_size] for start in range(0, episode_count, batch_size)]


def roll_out_episodes(
    pool: EnvPool, first_frames: np.ndarray, stack_size: int, select_actions: Callable[[int, np.ndarray], np.ndarray]
) -> Iterator[RolloutStep]:
    """Steps `pool` until every episode has ended.

    Args:
        first_frames: (E, H, W, 3), from `pool.reset`.
        select_actions: Maps the step's index and the (E, stack_size, H, W, 3) observations to (E, A) actions.
    """
    observations = np.repeat(first_frames[:, None], stack_size, axis=1)
    is_active = np.ones(len(first_frames), bool)
    for index in itertools.count():
        actions = select_actions(index, observations)
        if not np.isfinite(actions).all():
            raise Stop("The policy gave an action that is NaN or infinite.")
        pool.send(actions)
        result = pool.receive()
        observations = np.concatenate([observations[:, 1:], result.frame[:, None]], axis=1)
        was_active, is_active = is_active, is_active & ~(result.terminated | result.truncated)
        yield RolloutStep(actions, result, was_active, is_active)
        if not is_active.any():
            return
