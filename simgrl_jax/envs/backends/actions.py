"""Rescales the agent's actions in [-1, 1] to an environment's action bounds."""

import numpy as np

_UNBOUNDED = 1e10  # MuJoCo's value; other simulators use infinity or the largest float


class ActionRange:
    """Maps [-1, 1] linearly onto the (A,) bounds `low` and `high`.

    An unbounded `low` becomes min(-1, high - 2), and an unbounded `high` becomes max(1, low + 2).
    """

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        low, high = np.asarray(low, float), np.asarray(high, float)
        low = np.where(low > -_UNBOUNDED, low, np.minimum(-1, high - 2))
        high = np.where(high < _UNBOUNDED, high, np.maximum(1, low + 2))
        self._center, self._radius = (high + low) / 2, (high - low) / 2
        self.size = len(low)

    def __call__(self, action: np.ndarray) -> np.ndarray:
        return self._center + self._radius * action
