"""Runs that are imported from the authors' weights, and the weight files that are rejected."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import reference_files

from simgrl_jax import evaluate, import_weights, load_policy, report, saliency
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import write_json
from simgrl_jax.networks.torch_weights import select_prefix
from simgrl_jax.training.weight_files import read_weights


@pytest.fixture(scope="module")
def imported_run_directory(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("imported") / "run"
    return import_weights(
        reference_files.REFERENCE_DIRECTORY / "simgrl.npz", run_dir, task="finger_spin", action_repeat=250
    )


def test_imported_run_reproduces_reference_actions_and_q_values(imported_run_directory):
    reference, policy = reference_files.load("simgrl"), load_policy(imported_run_directory)
    critic, networks = policy.get_critic(), policy.networks
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(policy(reference["obs"]), reference["before/mean_action"], rtol=0, atol=5e-5)
        compute_q = jax.jit(
            lambda critic, frames: networks.q(critic, networks.encode(critic.trunk, frames), reference["action"])
        )
        np.testing.assert_allclose(compute_q(critic, reference["obs"])[0], reference["before/q"][0], rtol=0, atol=5e-5)


def test_imported_run_supports_saliency_evaluation_and_report_and_is_not_overwritten(
    imported_run_directory, finished_run_directory, tmp_path
):
    (row,) = saliency(imported_run_directory, ["train"], ["auto"], 1)
    assert 0 < row["tid_score"] < 1 and row["step"] == 500_000
    (score,) = evaluate(imported_run_directory, ["train"], 1)
    write_json(imported_run_directory / "scores" / "train.json", score)
    (cell,) = report(imported_run_directory, tmp_path)["results"]
    assert (cell["study"], cell["mean"]) == ("imported-500k-repeat250", score["mean"])
    with pytest.raises(Refusal, match="must observe the same states"):
        saliency([imported_run_directory, finished_run_directory], pictures=tmp_path)
    with pytest.raises(Refusal, match="already holds a run"):
        import_weights(reference_files.REFERENCE_DIRECTORY / "simgrl.npz", imported_run_directory, task="finger_spin")


@pytest.mark.parametrize(
    ("replaced_arrays", "arguments", "message"),
    [
        ({}, {"algorithm": None}, "image-level frame stack"),
        ({}, {"task": "finger_spin"}, "6 actions, but finger_spin takes 2"),
        ({"critic.Q2.trunk.2.bias": None}, {}, r"lacks a layer.*Q2\.trunk\.2\.bias"),
        ({"actor.mlp.2.bias": np.zeros(3)}, {}, r"linear1.bias has shape \(3,\), not \(24,\)"),
        ({"actor.mlp.2.bias": np.full(24, np.nan)}, {}, "NaN"),
        ({"actor.encoder.shared_cnn.layers.2.bias": np.ones(6)}, {}, "not one agent's"),
        ({"critic.encoder.head_cnn.layers.1.bias": np.ones(6)}, {}, "no such layer"),
    ],
)
def test_incompatible_weights_are_rejected(replaced_arrays, arguments, message, tmp_path):
    weights = select_prefix(reference_files.load("svea"), "weights/") | replaced_arrays
    np.savez(tmp_path / "weights.npz", **{name: array for name, array in weights.items() if array is not None})
    with pytest.raises(Refusal, match=message):
        import_weights(
            tmp_path / "weights.npz", tmp_path / "run", **{"task": "walker_walk", "algorithm": "svea"} | arguments
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["agent.pt", "agent.npz"])
def test_pickle_is_rejected_without_being_loaded(name, tmp_path):
    class MarkerOnLoad:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    (tmp_path / name).write_bytes(pickle.dumps(MarkerOnLoad(), protocol=2))
    with pytest.raises(Refusal, match=r"pickled agent(?s:.*)state_dict"):
        import_weights(tmp_path / name, tmp_path / "run", task="finger_spin")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_export_snippet_in_the_error_writes_the_same_weights_as_a_state_dict(tmp_path):
    torch = pytest.importorskip("torch")
    agent = torch.nn.ModuleDict({"actor": torch.nn.Linear(2, 3), "critic": torch.nn.Linear(4, 1)})
    torch.save(agent, tmp_path / "it's.pt")
    with pytest.raises(Refusal, match="a pickled agent") as error:
        read_weights(tmp_path / "it's.pt")
    subprocess.run([sys.executable, "-c", "\n".join(str(error.value).splitlines()[-2:])], cwd=tmp_path, check=True)
    torch.save({name: network.state_dict() for name, network in agent.items()}, tmp_path / "nested.pt")
    torch.save(agent.state_dict(), tmp_path / "flat.pt")
    for name in ("weights.npz", "nested.pt", "flat.pt"):
        np.testing.assert_equal(
            read_weights(tmp_path / name), {key: tensor.numpy() for key, tensor in agent.state_dict().items()}
        )
