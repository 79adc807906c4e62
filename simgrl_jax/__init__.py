"""SimGRL (Song et al., NeurIPS 2024) and its baselines in JAX.

The names below load on first use, so that `simgrl_jax.augment` and the environment workers import quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simgrl_jax.analysis.report import report
    from simgrl_jax.analysis.saliency import saliency
    from simgrl_jax.api import train
    from simgrl_jax.config.user_config import Config
    from simgrl_jax.evaluation.loading import load_policy
    from simgrl_jax.evaluation.scores import evaluate
    from simgrl_jax.sweeps.config import SweepConfig
    from simgrl_jax.sweeps.run import sweep
    from simgrl_jax.training.weight_import import import_weights

__version__ = "0.2.0"
__all__ = ["Config", "SweepConfig", "evaluate", "import_weights", "load_policy", "report", "saliency", "sweep", "train"]

_MODULES = {
    "Config": "config.user_config",
    "SweepConfig": "sweeps.config",
    "evaluate": "evaluation.scores",
    "import_weights": "training.weight_import",
    "load_policy": "evaluation.loading",
    "report": "analysis.report",
    "saliency": "analysis.saliency",
    "sweep": "sweeps.run",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
