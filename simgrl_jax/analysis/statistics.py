"""Statistics over seeds and tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simgrl_jax.analysis.run_loader import Point

BOOTSTRAP_SAMPLE_COUNT = 10_000


def compute_sample_std(scores: Sequence[float]) -> float | None:
    """The sample standard deviation, or None for fewer than two scores."""
    return float(np.std(scores, ddof=1)) if len(scores) > 1 else None


def compute_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest `count // 4` scores."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None


def estimate_interquartile_mean(scores: Sequence[Sequence[float]]) -> Estimate:
    """The interquartile mean over all seeds of all tasks, with its 95% confidence interval (Agarwal et al., 2021).

    Args:
        scores: For each task, the score of each seed. The bootstrap is stratified by task, so a task with one seed
            would contribute no variance. The interval is then None.
    """
    value = float(compute_interquartile_mean(np.concatenate(scores)))
    if min(map(len, scores)) < 2:
        return Estimate(value, None)
    generator = np.random.default_rng(0)
    samples = [generator.choice(task_scores, (BOOTSTRAP_SAMPLE_COUNT, len(task_scores))) for task_scores in scores]
    low, high = np.percentile(compute_interquartile_mean(np.concatenate(samples, axis=1)), [2.5, 97.5])
    return Estimate(value, (float(low), float(high)))


def align_curves(curves: Sequence[Sequence[Point]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Interpolates S curves at the N steps that any of them has within their common range.

    Returns:
        [N] steps, [S, N] seconds and [S, N] values.
    """
    start, end = max(curve[0].step for curve in curves), min(curve[-1].step for curve in curves)
    steps = np.array(sorted({point.step for curve in curves for point in curve if start <= point.step <= end}))
    columns = [np.array([(point.step, point.seconds, point.value) for point in curve], float).T for curve in curves]
    seconds, values = (np.array([np.interp(steps, curve[0], curve[index]) for curve in columns]) for index in (1, 2))
    return steps, seconds, values
