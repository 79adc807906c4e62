"""Runs the benchmark commands and checks their output. No timing has an upper bound."""

import json

import pytest
import runs
from PIL import Image
from updates import make_settings

from benchmarks.exchange import count_exchanged_bytes
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.policy_model import make_policy_model
from simgrl_jax.pytrees import count_bytes


def test_wallclock_times_the_trainer_and_writes_json_and_plot(tmp_path):
    flags = "--algorithms drq --implementations jax --batch-size 2 --seconds 0.01 --device cpu --plot plot.png --json"
    status, output, errors = runs.run_command("benchmarks.wallclock", *flags.split(), cwd=tmp_path)
    assert status == 0, errors
    (row,) = json.loads(output)
    names = "algorithm", "implementation", "precision", "batch_size", "device", "trunk_passes"
    assert [row[name] for name in names] == ["drq", "jax", "float32", 2, "cpu", 5.5]
    for name in ("update_seconds", "step_seconds"):
        assert sorted(row["samples"][name])[1] == row[name] > 0
    assert row["projected_run_seconds"] == 500_000 * row["step_seconds"]
    assert "A projection" in errors and row["renderer"] in errors
    assert Image.open(tmp_path / "plot.png").width > 1000


def test_exchanged_bytes_equal_the_size_of_the_gradients():
    settings = make_settings(devices=4, kernels="xla")
    critic, actor = make_policy_model(settings, make_algorithm(settings), action_size=2).networks.get_shapes()
    assert count_exchanged_bytes(settings) == pytest.approx(count_bytes(critic) + count_bytes(actor) / 2, rel=0.02)
