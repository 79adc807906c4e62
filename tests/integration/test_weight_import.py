"""Importing the authors' weights as algorithms whose networks match them or differ."""

import numpy as np
import pytest
import runs

from simgrl_jax import import_weights, load_policy
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.errors import Refusal

REFERENCE_DIRECTORY = runs.ROOT / "tests" / "reference"
ALGORITHMS_WITH_OTHER_NETWORKS = ("drqv2", "ear", "madi")
FILES_AND_TASKS = {"feature": ("simgrl.npz", "finger_spin"), "image": ("svea.npz", "walker_walk")}


@pytest.mark.parametrize("trunk", FILES_AND_TASKS)
@pytest.mark.parametrize("algorithm", ALGORITHMS_WITH_OTHER_NETWORKS)
def test_algorithm_with_other_networks_is_rejected(algorithm, trunk, tmp_path):
    file_name, task = FILES_AND_TASKS[trunk]
    with pytest.raises(Refusal, match=f"as {algorithm}, whose networks differ"):
        import_weights(REFERENCE_DIRECTORY / file_name, tmp_path / "run", task=task, algorithm=algorithm)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("algorithm", ["rad", "sgqn", "simgrl_f"])
def test_imported_policy_reproduces_the_reference_actions(algorithm, tmp_path):
    file_name, task = FILES_AND_TASKS[ALGORITHMS[algorithm].components.trunk]
    policy = load_policy(import_weights(REFERENCE_DIRECTORY / file_name, tmp_path, task=task, algorithm=algorithm))
    with np.load(REFERENCE_DIRECTORY / file_name) as reference:
        # An algorithm with random crops acts on the center of a larger frame.
        padding = (policy.rendered_size - reference["obs"].shape[2]) // 2
        observations = np.pad(reference["obs"], [(0, 0), (0, 0), (padding, padding), (padding, padding), (0, 0)])
        np.testing.assert_allclose(policy(observations), reference["before/mean_action"], rtol=0, atol=5e-5)


@pytest.mark.parametrize(("trunk", "algorithm"), [("feature", "svea"), ("image", "simgrl")])
def test_algorithm_with_another_frame_stack_is_rejected(trunk, algorithm, tmp_path):
    file_name, task = FILES_AND_TASKS[trunk]
    with pytest.raises(Refusal, match=f"{trunk}-level frame stack, which {algorithm} does not use"):
        import_weights(REFERENCE_DIRECTORY / file_name, tmp_path, task=task, algorithm=algorithm)
