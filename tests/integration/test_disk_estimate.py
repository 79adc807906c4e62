"""Compares the disk estimate with the size of a real run directory."""

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.migrations import read_stored_settings
from simgrl_jax.training.resource_estimates import estimate_resources


def count_file_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_disk_estimate_covers_peak_size_during_a_save(finished_run_directory):
    directory = RunDirectory(finished_run_directory)
    settings = read_stored_settings(directory.read_record(), directory.config)
    save_bytes = count_file_bytes(directory.checkpoints / "200") + directory.policy.stat().st_size
    peak_bytes = count_file_bytes(finished_run_directory) + save_bytes
    estimate = estimate_resources(settings, make_algorithm(settings), action_size=1)
    assert peak_bytes <= estimate.disk_bytes <= 1.6 * peak_bytes
