"""The hashes of a user's extension and environment, and their effect on resuming and on results."""

import importlib
import json
import re
import sys

import pytest
import runs

from simgrl_jax import SweepConfig, evaluate, saliency
from simgrl_jax.config.settings import Settings
from simgrl_jax.errors import Refusal
from simgrl_jax.runs.code_identity import identify_user_code
from simgrl_jax.runs.result_files import get_result_file_name
from simgrl_jax.sweeps.config import read_request
from simgrl_jax.sweeps.plan import plan_runs

HELPER = """
import functools

UNUSED = 1
GAINS = {"clean": 2.0, "strong": 3.0}

@functools.cache
def get_gain(power=1):
    return GAINS["clean"] ** power

def unused():
    return 0
"""
EXTENSION = """
from dataclasses import dataclass, field, replace
from pathlib import Path

import optax

import my_helper
from simgrl_jax.agents.losses import Plain

TABLE = Path(__file__).parent / "table.csv"
OPTIMIZER = optax.adam(0.001)

@dataclass(frozen=True)
class Scaled(Plain):
    weight: float = 0.5
    names: frozenset = field(default_factory=lambda: frozenset({"a", "b", "c"}))
    _OFFSET = 7

    def __call__(self, critic, step, target):
        "The loss."
        from my_lazy_helper import BIAS
        assert TABLE and OPTIMIZER, f"{self.weight:>{BIAS}} {TABLE!r}"
        return self.weight * my_helper.get_gain() * super().__call__(critic, step, target) + BIAS + self._OFFSET

def extend(algorithm, settings):
    return replace(algorithm, critic_loss=Scaled())
"""
SCRIPT = """
import argparse
import logging
import os
import sys

import gymnasium
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--reward-scale", type=float, default=1.0)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_known_args()[0]
logger, generator = logging.getLogger(__name__), np.random.default_rng()

class Constant(gymnasium.Env):
    render_mode = "rgb_array"
    action_space = observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, scale=None, options=None, render_mode=None):
        self.scale = options.reward_scale if options else scale

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        logger.debug("%s", generator.random())
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.scale, False, self.steps == 10, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

def read_attribute():
    return Constant(args.reward_scale)

def pass_namespace():
    return Constant(options=args)

def parse_late():
    return Constant(parser.parse_known_args()[0].reward_scale)

def make_by_id():
    return gymnasium.make("MyConstant-v0")

def read_variable():
    return Constant(float(os.environ.get("MY_SCALE", 1)))

def read_steps():
    return Constant(args.steps + args.seed)

gymnasium.register("MyConstant-v0", f"{__name__}:Constant", kwargs={"scale": args.reward_scale})

if __name__ == "__main__":
    import simgrl_jax

    options = {"preset": "debug", "algorithm": "drq", "eval_modes": (), "run_dir": "run", "workers": 1}
    simgrl_jax.train(simgrl_jax.Config(task=read_attribute, steps=args.steps, **options))
"""
FILES = {"my_ideas": EXTENSION, "my_helper": HELPER, "my_lazy_helper": "BIAS = 4\n", "my_script": SCRIPT}


@pytest.fixture
def write_project(tmp_path_factory, monkeypatch):
    """A function that writes `FILES` to a new directory on `sys.path`, with `old` replaced by `new`."""

    def unload_modules():
        for name in FILES:
            sys.modules.pop(name, None)
        if gymnasium := sys.modules.get("gymnasium"):
            gymnasium.registry.pop("MyConstant-v0", None)

    def write_modules(old="", new="", **files):
        directory = tmp_path_factory.mktemp("project")
        assert any(old in text for text in FILES.values())
        for name, text in (FILES | files).items():
            (directory / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(directory)
        unload_modules()
        return directory

    yield write_modules
    unload_modules()


def identify_extension():
    return identify_user_code(Settings(extension="my_ideas:extend"))


@pytest.mark.parametrize(
    ("old", "new", "changed_name"),
    [
        ("", "", None),
        ('"The loss."', "# A comment.\n", None),
        ("import optax\n", "import optax\n\n\nOTHER = 1\n", None),
        ("settings):", "settings) -> object:", None),
        ("UNUSED = 1", "UNUSED = 2", None),
        ("return 0", "return 1", None),
        ('"strong": 3.0', '"strong": 4.0', None),
        ('"clean": 2.0', '"clean": 2.5', "GAINS.clean"),
        ("** power", "* power", "my_helper.get_gain"),
        ("power=1", "power=2", "get_gain"),
        ("BIAS = 4", "BIAS = 5", "BIAS"),
        ("float = 0.5", "float = 0.25", "Scaled.weight"),
        ('"b", "c"', '"b"', "Scaled.names"),
        ("_OFFSET = 7", "_OFFSET = 8", "Scaled._OFFSET"),
        ("+ BIAS", "- BIAS", "Scaled.__call__"),
        ("0.001", "0.002", "OPTIMIZER"),
        ("table.csv", "other.csv", "TABLE"),
        ("Scaled())", "Scaled(2.0))", "extend"),
    ],
)
def test_extension_hash_changes_only_with_the_code_and_values_that_it_reaches(old, new, changed_name, write_project):
    write_project()
    before = identify_extension()
    write_project(old, new)
    after = identify_extension()
    assert (before["extension_hash"] != after["extension_hash"]) == bool(changed_name)
    changes = before["fingerprints"]["extension"].items() ^ after["fingerprints"]["extension"].items()
    assert all(changed_name in name for name, _ in changes), changes


def test_hash_describes_imported_code_if_its_file_is_edited_after_import(write_project):
    directory = write_project()
    importlib.import_module("my_ideas")
    (directory / "my_ideas.py").write_text(EXTENSION.replace("+ BIAS", "- BIAS - 0"))
    stale_hash = identify_extension()["extension_hash"]
    write_project("+ BIAS", "- BIAS - 0")
    assert stale_hash != identify_extension()["extension_hash"]


def test_hash_covers_deep_and_cyclic_references(write_project):
    functions = "".join(f"def f{index}(): return f{index + 1}()\n" for index in range(500))
    graph = "NODE = LEAF = [0.25]\nfor _ in range(2000): NODE = [NODE, NODE]\nLEAF.append(NODE)\n"
    helper = f"{graph}{functions}def f500(): return NODE\nget_gain = f0"
    write_project(my_helper=helper)
    before = identify_extension()["extension_hash"]
    write_project(my_helper=helper.replace("0.25", "0.5"))
    assert identify_extension()["extension_hash"] != before


def test_hash_depends_on_which_of_two_reached_objects_a_name_refers_to(write_project):
    helper = "A, B = {'gain': 1}, {'gain': 2}\nACTIVE = A\ndef get_gain(): return A, B, ACTIVE"
    write_project(my_helper=helper)
    before = identify_extension()["extension_hash"]
    write_project(my_helper=helper.replace("= A", "= B"))
    assert identify_extension()["extension_hash"] != before


def test_hashes_equal_those_of_stored_runs(write_project):
    """Measured on Python 3.12, 3.14 and 3.15. If these change, no stored run with such code resumes."""
    write_project("OPTIMIZER = optax.adam(0.001)", "OPTIMIZER = 1")
    hashes = identify_user_code(Settings(task="factory/my_script:pass_namespace", extension="my_ideas:extend"))
    assert (hashes["extension_hash"][:16], hashes["environment_hash"][:16]) == ("44dc6607392af353", "2465ab93be199e10")


@pytest.fixture
def identify_environment(write_project, monkeypatch):
    def identify_task(task, *arguments):
        monkeypatch.setattr(sys, "argv", ["my_script.py", *arguments])
        write_project()
        return identify_user_code(Settings(task=task))

    return identify_task


@pytest.mark.parametrize(
    "task",
    [
        *(f"factory/my_script:{name}" for name in ("read_attribute", "pass_namespace", "parse_late", "make_by_id")),
        "gymnasium/my_script:MyConstant-v0",
    ],
)
def test_environment_hash_depends_on_the_arguments_that_the_environment_reads(task, identify_environment):
    expected = identify_environment(task, "--reward-scale", "4")
    other_run = identify_environment(task, "--steps", "8", "--reward-scale=4", "--seed", "1")
    assert other_run["environment_hash"] == expected["environment_hash"]
    assert identify_environment(task, "--reward-scale", "4", "--steps", "8") == expected
    assert identify_environment(task, "--reward-scale", "2")["environment_hash"] != expected["environment_hash"]


def test_environment_hash_depends_on_variables_and_run_options_that_it_reads(identify_environment, monkeypatch):
    task = "factory/my_script:read_steps"
    first, other_seed = identify_environment(task), identify_environment(task, "--seed", "1")
    assert first["environment_hash"] != identify_environment(task, "--steps", "8")["environment_hash"]
    assert first["environment_hash"] == other_seed["environment_hash"] and first != other_seed
    before = identify_environment("factory/my_script:read_variable")
    monkeypatch.setenv("MY_SCALE", "4")
    assert identify_environment("factory/my_script:read_variable")["environment_hash"] != before["environment_hash"]


def test_script_resumes_unless_a_value_that_its_environment_reads_has_changed(write_project):
    directory = write_project()

    def run_script(*arguments):
        process = runs.start_process("my_script.py", *arguments, cwd=directory)
        return "".join(process.communicate(timeout=300)), process.returncode

    assert run_script()[1] == 0
    output, status = run_script("--reward-scale", 4)
    assert status and "args.reward_scale: was 1.0, now 4.0" in output and "already finished" not in output
    flags = ["--task", "factory/my_script:read_attribute", "--algorithm", "drq", "--run-dir", "run", "--steps", 6]
    status, output, errors = runs.run_command("experiments.run", *flags, "--workers", 1, cwd=directory)
    assert (status, "Resuming from step 4." in output) == (0, True), errors


def test_results_in_a_changed_environment_are_marked_and_the_change_is_named(
    write_project, tmp_path, monkeypatch, capsys
):
    def load_script(*arguments):
        monkeypatch.setattr(sys, "argv", ["my_script.py", *arguments])
        write_project(
            "    def render(", "    def object_mask(self): return np.eye(8) + np.eye(8)[::-1]\n    def render("
        )

    def evaluate_scores_and_saliency():
        options = {"episodes": 1, "workers": 1, "trust_code": True}
        return *evaluate(tmp_path, **options), *saliency(
            tmp_path, rhos=[0.9], pictures=tmp_path / "saliency", **options
        )

    load_script("--reward-scale", "4")
    runs.train_run(
        tmp_path, task="factory/my_script:read_attribute", algorithm="drq", steps=2, eval_modes=(), workers=1
    )
    original_rows = evaluate_scores_and_saliency()
    assert original_rows[0]["mean"] == 40 and "another version" not in capsys.readouterr().err
    load_script()
    changed_rows = evaluate_scores_and_saliency()
    assert changed_rows[0]["mean"] == 10
    assert capsys.readouterr().err.count("args.reward_scale: was 4.0, now 1.0") == 2
    for original, changed in zip(original_rows, changed_rows, strict=True):
        assert changed.keys() - original.keys() == {"changed_environment_hash"}
        assert get_result_file_name(changed) != get_result_file_name(original)
    assert len(list(tmp_path.glob("saliency/*.png"))) == 2


def test_edited_extension_is_rejected_by_run_and_by_sweep(write_project, tmp_path, capsys):
    options = {"extension": "my_ideas:extend", "steps": 2, "eval_modes": ()}
    run_dir = tmp_path / f"{runs.TASK}-simgrl+my_ideas.extend-debug-procedural-seed0"

    def plan_run():
        return plan_runs(read_request(SweepConfig(tasks=[runs.TASK], out=tmp_path, **options)), "debug")[0]

    write_project()
    record = json.loads((runs.train_run(run_dir, **options).run_dir / "config.json").read_text())
    assert record["extension_hash"] == identify_extension()["extension_hash"] and "environment_hash" not in record
    assert plan_run().status == "finished"

    write_project("float = 0.5", "float = 0.25")
    message = r"another version of its extension:\n  Scaled.weight: was 0.5, now 0.25\n"
    with pytest.raises(Refusal, match=message):
        runs.train_run(run_dir, **options)
    assert re.search(message, plan_run().error)

    # A run of release 0.2.0 has neither key. It resumes with a warning, and is checked from then on.
    del record["extension_hash"], record["fingerprints"]
    (run_dir / "config.json").write_text(json.dumps(record))
    runs.train_run(run_dir, **options | {"steps": 4})
    assert "no fingerprint of its extension" in capsys.readouterr().out
    assert "extension_hash" not in json.loads((run_dir / "config.json").read_text())
    write_project()
    with pytest.raises(Refusal, match=r"was 0\.25, now 0\.5"):
        runs.train_run(run_dir, **options | {"steps": 4})


def test_run_without_user_code_has_no_hash(finished_run_directory):
    assert not json.loads((finished_run_directory / "config.json").read_text()).keys() & {
        "extension_hash",
        "environment_hash",
    }
