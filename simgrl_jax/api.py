"""`train`, which combines training with the analysis that its evaluations may include."""

from simgrl_jax.analysis.tid_evaluation import measure_tid
from simgrl_jax.config.user_config import Config
from simgrl_jax.training.run import Result, run_training


def train(config: Config) -> Result:
    """Trains, evaluates and saves as `python -m experiments.run` does. The same config again resumes.

    Raises:
        Refusal: For an invalid setting, missing data or an unsuitable machine. An existing run is unchanged.
        Stop: For a failure during training. The last valid checkpoint is kept.
    """
    return run_training(config, measure_tid)
