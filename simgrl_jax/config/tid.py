"""The settings of a TID measurement."""

import contextlib

from simgrl_jax.errors import Refusal

DEFAULT_RHOS = ("auto", 0.9, 0.95)  # the paper's
DEFAULT_TID_EPISODES = 16
DEFAULT_FIGURE_STEP = 60


def parse_rho(value: float | str) -> float | str:
    """Returns "auto", or a number between 0 and 1."""
    if str(value).strip().lower() == "auto":
        return "auto"
    with contextlib.suppress(ValueError):
        if 0 < float(value) < 1:
            return float(value)
    raise Refusal(f"rho must be auto or a number between 0 and 1, such as 0.95, not {value!r}.")
