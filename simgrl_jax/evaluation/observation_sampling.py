"""Observations with their true object masks, in states that are the same for every policy."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simgrl_jax.envs.interface import Scene
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.evaluation.rollout import (
    EPISODE_BATCH_SIZE,
    EVALUATION_SEED_OFFSET,
    roll_out_episodes,
    split_episodes,
)

SEED = EVALUATION_SEED_OFFSET  # so the initial states, colors and clips are those on which seed 0 is evaluated
RANDOM_STEP_COUNT = 24  # of each episode
STRIDE = 4  # steps for which a random action is repeated, and between two observations


class Observations(NamedTuple):
    frames: np.ndarray  # uint8 (N, T, H, W, 3)
    objects: np.ndarray  # bool (N, T, H, W)


class Trace(NamedTuple):
    """The first S steps of an episode. It omits a terminal step, whose state the pool does not keep."""

    frames: list[np.ndarray]  # S + 1 of uint8 (H, W, 3)
    objects: list[np.ndarray]  # S + 1 of bool (H, W)
    actions: list[np.ndarray]  # S of (A,)

    def get_observations(self, steps: Sequence[int], stack_size: int) -> Observations:
        """The stacks after these steps, padded with the first frame."""
        stacks = [[max(step - age, 0) for age in reversed(range(stack_size))] for step in steps]
        return Observations(*(np.array([[images[i] for i in stack] for stack in stacks]) for images in self[:2]))


def _record_traces(
    pool: EnvPool,
    episodes: Sequence[int],
    max_steps: int,
    select_actions: Callable[[int, np.ndarray], np.ndarray],
    stack_size: int = 1,
) -> list[Trace]:
    first_frames = pool.reset(episodes)
    traces = [Trace([frame], [mask], []) for frame, mask in zip(first_frames, pool.get_masks(), strict=True)]
    for step in itertools.islice(roll_out_episodes(pool, first_frames, stack_size, select_actions), max_steps):
        if step.is_active.any():
            columns = step.result.frame, pool.get_masks(), step.actions
            for index in np.flatnonzero(step.is_active):
                for history, column in zip(traces[index], columns, strict=True):
                    history.append(column[index])
    return traces


def sample_common_observations(pool: EnvPool, scene: Scene, stack_size: int, episodes: int) -> Observations:
    """Every `STRIDE`th stack of the start of each episode, under random actions seeded by the episode's number.

    The states are the same in every mode and at every frame size. A shorter episode gives its last stack.
    """
    # Brax's rounding depends on its batch size, so that must not depend on the number of workers.
    batch_size = min(episodes, EPISODE_BATCH_SIZE if scene.task.family == "brax" else len(pool.process_ids))
    action_size = pool.load(scene, [SEED] * batch_size).action_size

    def record_batch(episode_numbers: range) -> list[Trace]:
        def sample_actions(index: int, observations: np.ndarray) -> np.ndarray:
            generators = (np.random.default_rng([episode, index // STRIDE]) for episode in episode_numbers)
            return np.stack([generator.uniform(-1, 1, action_size) for generator in generators])

        return _record_traces(pool, episode_numbers, RANDOM_STEP_COUNT, sample_actions)

    observations = [
        trace.get_observations(range(STRIDE, len(trace.frames), STRIDE) or [len(trace.actions)], stack_size)
        for episode_numbers in split_episodes(episodes, batch_size)
        for trace in record_batch(episode_numbers)
    ]
    return Observations(*map(np.concatenate, zip(*observations, strict=True)))


def roll_out_policy(pool: EnvPool, scene: Scene, policy: Policy, max_steps: int | None) -> Trace:
    """The first episode under `policy`, complete or up to `max_steps`."""
    episode_steps = pool.load(scene, [SEED]).episode_steps
    max_steps = episode_steps if max_steps is None else max_steps
    return _record_traces(pool, [1], max_steps, lambda _, stacks: policy(stacks), policy.settings.frames)[0]


def replay_trace(pool: EnvPool, scene: Scene, original: Trace) -> Trace:
    """The states of a trace from `roll_out_policy`, in a scene of another frame size or quality."""
    pool.load(scene, [SEED])
    return _record_traces(pool, [1], len(original.actions), lambda index, _: original.actions[index][None])[0]
