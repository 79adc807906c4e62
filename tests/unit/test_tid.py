"""The TID metrics, against their definition in NumPy."""

import jax
import numpy as np
import pytest

from simgrl_jax.analysis import tid


def compute_score(mask, object_mask):
    return np.sqrt(np.sum(mask & object_mask) ** 2 / (mask.sum() * object_mask.sum()))


@pytest.mark.parametrize("rho", ["auto", 0.9])
def test_tid_matches_its_definition(rho):
    generator = np.random.default_rng(0)
    objects = generator.random((6, 4, 13, 17)) < generator.uniform(0.05, 0.4, (6, 1, 1, 1))
    objects[5, 2] = False
    magnitude = np.float32(generator.random(objects.shape) + 0.5 * objects).round(2)  # Rounding creates ties.
    actual = jax.jit(lambda: tid.tid(tid.salient(magnitude, objects, rho), objects))()

    for index, (frames, object_mask) in enumerate(zip(magnitude[:5], objects, strict=False)):
        quantile = round(1 - object_mask.mean(), 3) if rho == "auto" else rho
        mask = np.array([frame >= np.quantile(np.float64(frame), quantile) for frame in frames])
        frame_scores = [100 * compute_score(*pair) for pair in zip(mask, object_mask, strict=True)]
        expected = compute_score(mask, object_mask), np.var(frame_scores)
        np.testing.assert_allclose((actual.score[index], actual.variance[index]), expected, rtol=1e-4)
    assert np.isnan([actual.score[5], actual.variance[5]]).all()
