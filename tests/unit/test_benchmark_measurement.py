"""The benchmarks' clock, settings and report, without running a benchmark."""

import re

import pytest
import runs

from benchmarks import interfaces, timing, wallclock, wallclock_report
from benchmarks.runners import TRUNK_PASSES, RunnerConfig
from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.data.directories import get_cache_directory, get_data_directory
from simgrl_jax.errors import Refusal
from simgrl_jax.training.trainer import count_due_updates


def make_runner_config(algorithm):
    return RunnerConfig(algorithm, "jax", "float32", "cpu", 8, "finger_spin", 2, "auto", "hardware")


def make_row(algorithm, seconds):
    warm_up = {"warm_up_seconds": 9, "warm_up_updates": 4, "num_envs": 2, "version": "jax", "render_quality": "fast"}
    sample = {"update_seconds": seconds, "step_seconds": seconds, "environment_seconds": 0.1}
    return wallclock._make_row(make_runner_config(algorithm), warm_up, [sample] * 3, 10**9)


def test_clock_is_read_only_after_synchronization(monkeypatch):
    clock, queued_seconds = [0.0], [100.0]  # The earlier work must not be counted.

    def synchronize():
        clock[0] += sum(queued_seconds)
        queued_seconds.clear()

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    assert timing.measure_seconds_per_call(lambda: queued_seconds.append(0.25), synchronize, 10) == 0.25
    assert clock[0] >= 110


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_timed_vector_step_has_one_update_per_environment(algorithm):
    settings = make_runner_config(algorithm).make_settings()
    steps = (settings.warmup_steps + index * settings.num_envs for index in range(3))
    assert [count_due_updates(settings, step) for step in steps] == [2, 4, 6]


def test_algorithm_without_pass_count_is_reported_without_per_pass_ratio(monkeypatch):
    monkeypatch.delitem(TRUNK_PASSES, "sada")
    rows = [make_row("drq", 1.1), make_row("svea", 3.4), make_row("sada", 2.2)]
    lines = wallclock_report.format_report(rows).splitlines()[2:5]
    ratios = [re.split(r" {2,}", line)[3:5] for line in lines]
    assert ratios == [["1.00", "1.00"], ["3.09", "2.00"], ["2.00", "-"]]
    assert rows[2]["trunk_passes"] is None


def test_manual_lists_the_trunk_pass_counts():
    rows = re.findall(r"^\| `(\w+)` .*\| ([\d.]+) \| ([\d.]+) \|", (runs.ROOT / "docs/algorithms.md").read_text(), re.M)
    expected = {name: (count, round(count / TRUNK_PASSES["simgrl"], 2)) for name, count in TRUNK_PASSES.items()}
    assert {name: (float(count), float(cost)) for name, count, cost in rows} == expected
    assert TRUNK_PASSES.keys() <= ALGORITHMS.keys()


def test_wallclock_rejects_fewer_than_three_repeats():
    with pytest.raises(Refusal, match="at least 3"):
        wallclock.run_benchmark(wallclock.Flags(repeats=2))


def test_interfaces_uses_a_temporary_cache_and_keeps_the_default_data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGRL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SIMGRL_DATA_DIR", "")
    monkeypatch.setattr(
        "benchmarks.cases.report.generate_cases",
        lambda _: [(str(get_data_directory()), str(get_cache_directory()), [1.0])],
    )
    (row,) = interfaces.run_benchmark(interfaces.Flags(groups=("report",)))
    assert row["name"] == str(tmp_path / "data") and row["input"] != str(tmp_path)
