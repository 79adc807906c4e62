"""Two real processes, connected over 127.0.0.1."""

import json
import socket
import time

import numpy as np
import psutil
import pytest
import runs

from simgrl_jax import Config
from simgrl_jax.distributed import hosts
from simgrl_jax.errors import Refusal

# Runs the real command, and then prints a digest of this host's copy of the training state and the replay buffer.
DIGEST_SCRIPT = """-c 
import runpy, zlib, jax, numpy
from simgrl_jax.training.loop import TrainingLoop
run = TrainingLoop.run
def run_and_digest(self):
    run(self)
    leaves = jax.tree.leaves((self.trainer.state, self.trainer.replay))
    print("digest", [zlib.crc32(numpy.array(leaf.addressable_data(0))) for leaf in leaves])
TrainingLoop.run = run_and_digest
runpy.run_module("experiments.run", run_name="__main__")
"""  # noqa: W291


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start_hosts(monkeypatch):
    """A function that starts one single-device host for each list of flags."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    processes = []

    def start_processes(*flag_lists):
        host_flags = "--hosts", 2, "--coordinator", f"127.0.0.1:{find_free_port()}", "--host-index"
        processes.extend(
            runs.start_process(DIGEST_SCRIPT, *flags, *host_flags, index) for index, flags in enumerate(flag_lists)
        )
        return processes[-len(flag_lists) :]

    yield start_processes
    for process in processes:
        process.kill()


def wait_for_exit(processes):
    return [(*process.communicate(timeout=300), process.returncode) for process in processes]


def wait_until(condition, processes):
    while not condition():
        assert all(process.poll() is None for process in processes), wait_for_exit(processes)
        time.sleep(0.02)


def test_two_hosts_match_one_host_and_both_exit_on_a_signal_or_worker_failure(
    start_hosts, finished_run_directory, tmp_path
):
    flags = runs.make_flags(tmp_path, "--steps", "100k", "--replay-capacity", 1000, "--eval-every", 100)
    processes = start_hosts(flags, flags)
    wait_until((tmp_path / "policy.npz").exists, processes)
    processes[1].terminate()
    (primary_output, _, status), (secondary_output, _, secondary_status) = wait_for_exit(processes)
    assert (status, secondary_status, "step" in secondary_output) == (143, 143, False)
    assert "2 x cpu on 2 hosts" in primary_output and "Interrupted at step" in primary_output
    assert json.loads((tmp_path / "config.json").read_text())["device_count"] == 2
    assert runs.read_log(tmp_path, "metrics")[0] == pytest.approx(
        runs.read_log(finished_run_directory, "metrics")[0], rel=1e-3
    )
    warmup_bytes = 22 * 24 * 24 * 3  # These frames do not depend on rounding.
    assert (
        runs.read_learned_state(tmp_path)["frames"][:warmup_bytes]
        == runs.read_learned_state(finished_run_directory)["frames"][:warmup_bytes]
    )

    row_count, processes = len(runs.read_log(tmp_path, "metrics")), start_hosts(flags, flags)
    wait_until(lambda: len(runs.read_log(tmp_path, "metrics")) > row_count, processes)
    psutil.Process(processes[1].pid).children()[0].kill()
    for _, errors, status in wait_for_exit(processes):
        assert status == 1 and "On host 1: Environment worker" in errors and "Traceback" not in errors


def test_replicas_stay_identical_and_run_resumes_with_another_host_count(start_hosts, tmp_path):
    runs.train_run(tmp_path / "single_host", steps=60, eval_modes=())
    runs.train_run(tmp_path / "resumed", steps=40, eval_modes=())
    flags = runs.make_flags(tmp_path / "resumed", "--steps", 50, "--json", "--eval-modes", "train")
    (first, errors, status), (second, other_errors, _) = wait_for_exit(start_hosts(flags, flags))
    assert status == 0, errors
    assert json.loads(first) == json.loads(second)
    assert len({text.split("digest")[1].splitlines()[0] for text in (errors, other_errors)}) == 1
    runs.train_run(tmp_path / "resumed", steps=60, eval_modes=())
    resumed, single_host = (runs.read_learned_state(tmp_path / name) for name in ("resumed", "single_host"))
    # Adam's updates are invariant to the gradient's scale, but its moments are not.
    moments = [name for name in single_host if "critic_optimizer" in name and ".mu." in name]
    assert moments
    for name in moments:
        actual, expected = (np.frombuffer(run[name], np.float32) for run in (resumed, single_host))
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected), name


def test_slurm_tasks_connect_and_reject_differing_settings(tmp_path, monkeypatch):
    address = f"127.0.0.1:{find_free_port()}"
    slurm_variables = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1}
    monkeypatch.setenv("JAX_COORDINATOR_PORT", address.split(":")[1])
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    processes = []
    for task in range(2):
        for name, value in (slurm_variables | {"PROCID": task, "LOCALID": task}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        processes.append(runs.start_process("-m experiments.run", *runs.make_flags(tmp_path, "--seed", task)))
    for _, errors, status in wait_for_exit(processes):
        assert status == 2 and "seed is 0 on host 0 but 1 on host 1" in errors and "--hosts 1" in errors
    assert not list(tmp_path.iterdir())
    assert hosts.join_hosts(1, None, None, 1) == hosts.SINGLE_HOST


def test_missing_host_causes_join_timeout(start_hosts, tmp_path):
    ((_, errors, status),) = wait_for_exit(start_hosts(runs.make_flags(tmp_path, "--join-timeout", 1)))
    assert status == 2 and "did not all join within 1 s" in errors and "Traceback" not in errors


def test_blocked_test_collective_causes_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("simgrl_jax.training.startup.run_test_collective", lambda mesh: time.sleep(2))
    with pytest.raises(Refusal, match=r"test collective in 0\.1 s"):
        runs.train_run(tmp_path, devices=2, join_timeout=0.1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hosts": 0}, "at least 1"),
        ({"hosts": 2, "host_index": 0}, "give all of"),
        ({"hosts": 2, "host_index": 2, "coordinator": "node:1"}, "from 0 to 1"),
        ({"hosts": 2, "host_index": 1, "coordinator": "node"}, "an address and a port"),
    ],
)
def test_invalid_host_flags_are_rejected(overrides, message):
    with pytest.raises(Refusal, match=message):
        Config(task=runs.TASK, **overrides)
