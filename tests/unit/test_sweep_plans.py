"""How a sweep expands its flags and file into runs, and allocates resources to them. No test trains."""

import csv
import dataclasses
import random
import re
from collections import Counter

import pytest
import runs
import tyro

import simgrl_jax
from simgrl_jax import Config, SweepConfig, commands
from simgrl_jax.config.identity import is_replication
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.settings import FIELDS
from simgrl_jax.errors import Refusal
from simgrl_jax.sweeps import slurm
from simgrl_jax.sweeps.config import read_request
from simgrl_jax.sweeps.device_discovery import Machine
from simgrl_jax.sweeps.plan import plan_runs
from simgrl_jax.sweeps.resource_allocation import allocate_resources, count_parallel_runs, make_run_environment
from simgrl_jax.sweeps.run_process import RunFlags, format_run_flags
from simgrl_jax.user_code.options import resolve_options

GB = 10**9
EXTENSION = "sweep_extensions:set_weight"
SWEEP_FILE = """
tasks = ["Finger-Spin", "cup_catch"]
seeds = [1, 0]
steps = "2k"
batch-size = 16

[[groups]]
algorithms = ["simgrl", "drq"]

[[groups]]
tasks = "walker_walk"
steps = 3000

[[groups]]
name = "alpha=0.3"
tasks = ["finger_spin"]
overlay_alpha = 0.3
"""


def plan_sweep(preset="full", **overrides):
    return plan_runs(read_request(SweepConfig(**overrides)), preset)


@pytest.fixture
def plan_file(tmp_path):
    def plan_from_text(text, **overrides):
        (tmp_path / "sweep.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return {run.name: run.settings for run in plan_sweep(file=tmp_path / "sweep.toml", out=tmp_path, **overrides)}

    return plan_from_text


def test_groups_inherit_top_level_values_and_have_separate_directories(plan_file):
    planned = plan_file(SWEEP_FILE)
    expected = {
        "finger_spin-simgrl-full-procedural": (2000, 0.5),
        "finger_spin-drq-full-no_overlay": (2000, 0.5),
        "ball_in_cup_catch-simgrl-full-procedural": (2000, 0.5),
        "ball_in_cup_catch-drq-full-no_overlay": (2000, 0.5),
        "walker_walk-simgrl-full-procedural": (3000, 0.5),
        "alpha=0.3/finger_spin-simgrl-full-procedural": (2000, 0.3),
    }
    assert [(name, (each.steps, each.overlay_alpha)) for name, each in planned.items()] == [
        (f"{name}-seed{seed}", values) for seed in (0, 1) for name, values in expected.items()
    ]
    assert {each.batch_size for each in planned.values()} == {16}
    assert plan_file(b"\xef\xbb\xbf" + SWEEP_FILE.replace("\n", "\r\n").replace("seeds", "Seeds").encode()) == planned


def test_flags_override_settings_and_filter_groups(plan_file):
    planned = plan_file(SWEEP_FILE, tasks=["finger_spin"], algorithms=["simgrl"], seeds=[7], steps=10, preset="debug")
    name = "finger_spin-simgrl-debug-procedural-seed7"
    assert {name: each.steps for name, each in planned.items()} == {name: 10, f"alpha=0.3/{name}": 10}
    with pytest.raises(Refusal, match=r"no group .* task cheetah_run"):
        plan_file('[[groups]]\ntasks = ["finger_spin"]', tasks=["finger_spin", "cheetah_run"])


def test_setting_reaches_only_the_algorithms_that_read_it(tmp_path):
    overrides = {"algorithms": ["sgqn", "drq"], "sgqn_quantile": 0.8, "overlay": "photos", "shift": 2}
    configs = [run.config for run in plan_sweep(tasks=["finger_spin"], out=tmp_path, **overrides)]
    assert [(each.sgqn_quantile, each.overlay, each.shift) for each in configs] == [(0.8, "photos", 2), (None, None, 2)]
    with pytest.raises(Refusal, match=r"sgqn_quantile has no effect on svea, drq, .* read it: sgqn\."):
        plan_sweep(tasks=["finger_spin"], out=tmp_path, **overrides | {"algorithms": ["svea", "drq"]})


def test_flags_may_select_runs_that_do_not_read_a_setting_of_the_file(plan_file, tmp_path):
    (run,) = plan_sweep(file=runs.ROOT / "sweeps/methods_learn.toml", algorithms=["cg2a"], out=tmp_path)
    assert run.config.tlda_grid is None
    text = 'tasks = ["finger_spin"]\nsgqn_quantile = 0.8\n'
    assert len(plan_file(text + 'algorithms = ["sgqn"]', algorithms=["drq"])) == 1
    assert [each.sgqn_quantile for each in plan_file(text, algorithms=["sgqn"]).values()] == [0.8]


def test_options_merge_key_by_key_and_each_value_has_its_own_run(plan_file):
    text = f"""
        tasks = ["finger_spin"]
        extension = "{EXTENSION}"
        options = {{weight = 0.5, label = "top"}}
        [[groups]]
        [[groups]]
        [groups.options]
        weight = 2
        [[groups]]
        extension = ""
        options = {{}}
    """

    def get_options(**overrides):
        return [settings.options for settings in plan_file(text, **overrides).values()]

    assert list(plan_file(text)) == [
        "finger_spin-simgrl+sweep_extensions.set_weight+label=top+weight=0.5-full-procedural-seed0",
        "finger_spin-simgrl+sweep_extensions.set_weight+label=top+weight=2.0-full-procedural-seed0",
        "finger_spin-simgrl-full-procedural-seed0",
    ]
    assert get_options() == [{"label": "top", "weight": 0.5}, {"label": "top", "weight": 2.0}, {}]
    assert get_options(options=["label=flag"]) == [{"label": "flag", "weight": 0.5}, {"label": "flag", "weight": 2}, {}]
    assert get_options(options={"weight": 3}) == [{"label": "top", "weight": 3.0}, {}]


def test_options_flag_without_an_extension_is_rejected(tmp_path):
    with pytest.raises(Refusal, match=r"options has no effect on simgrl, .* needs --extension"):
        plan_sweep(tasks=["finger_spin"], options=["weight=0.5"], out=tmp_path)


def test_duplicate_runs_are_planned_once(plan_file):
    assert len(plan_file('tasks = ["cup_catch", "ball-in-cup-catch"]\n[[groups]]\nseeds = [0, 0, 1]\n[[groups]]')) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1", "Unknown key 'seed'. Did you mean seeds"),
        ('algorithms = ["simgirl"]', "Did you mean simgrl"),
        ("algorithms = [3]", "algorithm must be a quoted string"),
        ("seeds = []", "seeds must list"),
        ("seeds = [0.5]", "seed must be an integer"),
        ("steps = true", "steps must be a number"),
        ('discount = "0.9"', "discount must be a number without quotes"),
        ("discount = [0.9, 0.99]", "make a named group for each"),
        ("eval_modes = 3", "eval_modes must be a list of quoted strings"),
        ("batch-size = 8\nbatch_size = 16", "batch_size is given twice"),
        ("tlda_grid = 3", "tlda_grid has no effect on simgrl"),
        ('[[groups]]\nalgorithms = ["tlda"]\n[[groups]]\ntlda_grid = 3', "tlda_grid has no effect on simgrl"),
        ("options = {weight = 0.5}", "options has no effect on simgrl, .* needs --extension"),
        (f'[[groups]]\nextension = "{EXTENSION}"\n[[groups]]\noptions.weight = 1', "options has no effect on simgrl,"),
        (f'extension = "{EXTENSION}"\noptions.wieght = 1', "'wieght'. Did you mean weight"),
        (f'extension = "{EXTENSION}"\noptions.weight = [1, 2]', r"weight .* must be float, not \[1, 2\]"),
        (f'extension = "{EXTENSION}"\noptions.tags = ["a,b"]', "tags .* cannot be passed to a run"),
        (f'extension = "{EXTENSION}"\noptions.label = "\\u0000"', "label .* cannot be passed to a run"),
        ("parallel = 0", "parallel must be"),
        ("preset = debug", r"not valid TOML.*line 2"),
        ("[groups]\nsteps = 1", r"\[\[groups\]\]"),
        ('[[groups]]\nname = "../up"', "is a directory name"),
        ("[[groups]]\nshift = 1\n[[groups]]\nshift = 2", "would train in .* differ in shift"),
        ('[[groups]]\nname = "a"\nshift = 1\n[[groups]]\nname = "A"', "differ in shift"),
        ('[[groups]]\ndevice = "cpu"\n[[groups]]\nname = "b"', "differ in device"),
        ("[sbatch]\nsteps = 5", "Move it above"),
        ("[sbatch]\nntasks-per-node = 2", "sets the sbatch option ntasks-per-node itself"),
        ('[sbatch]\ncomment = "a\\nb"', "single-line string"),
        (f'seeds = {list(range(6000))}\nalgorithms = ["sac", "drq"]', "more than 10,000 runs"),
    ],
    ids=lambda value: value[-24:],
)
def test_invalid_sweep_file_is_rejected_with_its_cause(text, message, plan_file):
    with pytest.raises(Refusal, match=message):
        plan_file(f'tasks = ["finger_spin"]\n{text}')


def test_every_setting_round_trips_through_the_run_flags(tmp_path):
    settings = resolve_settings(Config(task="walker_walk", tensorboard=True, overlay="-my photos"), "small")
    options = {"label": " --it's a=b, c ", "tags": ["-x", "y z"], "weight": -1e-7}
    settings = dataclasses.replace(settings, extension=EXTENSION, options=options)  # An extension reads every setting.
    overrides = {name: getattr(settings, name) for name in FIELDS.keys() - {"task", "algorithm", "seed"}}
    for modes in (settings.eval_modes, ()):
        (run,) = plan_sweep(tasks=["walker_walk"], out=tmp_path / "it's here", **overrides | {"eval_modes": modes})
        arguments = format_run_flags(run.config)
        flags = tyro.cli(RunFlags, args=arguments, registry=commands._registry, config=(tyro.conf.DisallowNone,))
        parsed = resolve_options(Config(**vars(flags)))
        assert parsed.run_dir == run.run_dir
        assert resolve_settings(parsed, "full") == dataclasses.replace(settings, eval_modes=modes)


@pytest.mark.parametrize("path", ["dmcontrol_gb.toml", "ablation.toml", "distracting.toml"])
def test_paper_sweeps_are_replications_except_for_interpretations(path, tmp_path):
    planned = plan_sweep(file=runs.ROOT / "sweeps" / path, out=tmp_path)
    assert all(is_replication(run.settings) == (run.settings.algorithm not in ("ear", "cg2a")) for run in planned)
    assert set(Counter((run.settings.task, run.settings.algorithm) for run in planned).values()) == {5}


def test_paper_sweeps_cover_every_published_score(tmp_path):
    planned_cells = {
        (run.settings.task, run.settings.algorithm, mode)
        for path in ("dmcontrol_gb.toml", "robot.toml")
        for run in plan_sweep(file=runs.ROOT / "sweeps" / path, out=tmp_path)
        for mode in (*run.settings.eval_modes, "test_average")
    }
    (published_path,) = (runs.ROOT / "simgrl_jax").rglob("published*.csv")
    rows = list(csv.DictReader(published_path.read_text().splitlines()))
    assert rows
    assert {(row["task"], row["algorithm"], row["mode"]) for row in rows} <= planned_cells


@pytest.mark.parametrize("path", sorted((runs.ROOT / "sweeps").glob("*.toml")), ids=lambda path: path.name)
def test_every_sweep_file_plans_runs(path, tmp_path):
    assert {run.status for run in plan_sweep(file=path, out=tmp_path)} == {"waiting"}


def test_dry_run_lists_estimates_and_missing_data_and_writes_nothing(tmp_path, capsys):
    overrides = {"tasks": ["walker_walk"], "algorithms": ["rad", "svea"], "preset": "paper", "out": tmp_path / "out"}
    overrides["eval_modes"] = ["distracting_0.2", "distracting_0.05"]
    simgrl_jax.sweep(SweepConfig(**overrides, dry_run=True, slurm=True, sbatch=["--partition=a b"]))
    output = capsys.readouterr().out
    assert re.search(r"walker_walk-rad-paper-no_overlay-seed0 +waiting +0/500,000 +16\.\d GB +1[56]\.\d GB", output)
    assert "--gres=gpu:1 '--partition=a b'" in output
    assert "To get Places365" in output
    assert re.findall(r"needs (\d+) videos of DAVIS", output) == ["8"]
    assert not list(tmp_path.iterdir())


def test_sbatch_option_replaces_the_default_for_the_same_resource():
    (run,) = plan_sweep(tasks=["walker_walk"], devices=2)
    assert slurm.resolve_sbatch_options(run, {})["gres"] == "gpu:2"
    overrides = {"gpus": "h100:2", "mem_per_gpu": "20G", "cpus_per_gpu": "4", "time": "30"}
    assert slurm.resolve_sbatch_options(run, overrides) == overrides | {"requeue": True}


def allocate_all(planned, machine, max_parallel=None):
    """The (run, allocation) pairs of the runs that start together."""
    parallel_count, pairs = count_parallel_runs(planned, machine, max_parallel), []
    for run in planned:
        if allocation := allocate_resources(run, machine, [each for _, each in pairs], parallel_count):
            pairs.append((run, allocation))
    return pairs


@pytest.mark.parametrize(
    ("machine", "seed_count", "max_parallel", "expected_gpus"),
    [
        (Machine("gpu", (80 * GB,) * 2, 500 * GB, 64), 3, None, [0, 1, 0]),
        (Machine("gpu", (80 * GB,) * 2, 500 * GB, 64), 20, None, [0, 1] * 4),
        (Machine("gpu", (80 * GB,) * 2, 500 * GB, 64), 20, 2, [0, 1]),
        (Machine("gpu", (80 * GB,) * 2, 500 * GB, 6), 20, None, [0, 1, 0]),
        (Machine("gpu", (80 * GB,), 25 * GB, 8), 20, None, [0, 0]),
        (Machine("gpu", (8 * GB,) * 2, 500 * GB, 64), 20, None, [0, 1]),  # each run fails with its own hint
        (Machine("tpu", (), 500 * GB, 64), 20, None, [None]),
        (Machine("cpu", (), 60 * GB, 8), 20, None, [None] * 3),
    ],
)
def test_runs_use_idle_gpus_before_sharing_one(machine, seed_count, max_parallel, expected_gpus, tmp_path):
    pairs = allocate_all(
        plan_sweep(tasks=["walker_walk"], seeds=range(seed_count), out=tmp_path), machine, max_parallel
    )
    assert [allocation.gpu_indices[0] if allocation.gpu_indices else None for _, allocation in pairs] == expected_gpus


def test_memory_fractions_cover_each_estimate_and_never_oversubscribe_a_gpu(tmp_path):
    generator, shared_count = random.Random(0), 0
    planned = [
        run
        for capacity in (10_000, 200_000, 500_000)
        for devices in (1, 2)
        for run in plan_sweep(tasks=["walker_walk"], replay_capacity=capacity, devices=devices, out=tmp_path)
    ]
    for _ in range(100):
        gpu_bytes = tuple(generator.choice([16, 24, 80]) * GB for _ in range(generator.randint(2, 4)))
        machine, total_fractions = Machine("gpu", gpu_bytes, 2000 * GB, generator.choice([4, 16, 64])), Counter()
        inherited = {"CUDA_VISIBLE_DEVICES": "7, GPU-a,3,5", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}
        for run, allocation in allocate_all(generator.choices(planned, k=generator.randint(1, 30)), machine):
            environment = make_run_environment(allocation, machine, inherited)
            (fraction,) = (float(value) for name, value in environment.items() if name.endswith("MEM_FRACTION"))
            names = environment["CUDA_VISIBLE_DEVICES"].split(",")
            assert len(set(names)) == run.settings.devices
            for index in map(["7", "GPU-a", "3", "5"].index, names):
                assert fraction * gpu_bytes[index] > run.resources.device_bytes
                total_fractions[index] += fraction
            shared_count += allocation.runs_per_gpu > 1
        assert max(total_fractions.values()) <= 0.92
    assert shared_count > 100
