"""Invalid settings end a command or `train` with a clear error, before any file is written."""

import json
import subprocess
import sys

import pytest
import runs

from simgrl_jax.errors import Refusal


@pytest.mark.parametrize(
    ("command", "expected_status", "expected_text"),
    [
        ("experiments.run --help", 0, "agent steps"),
        ("experiments.evaluate --help", 0, "--episodes"),
        ("experiments.doctor --help", 0, "renderer"),
        ("experiments.data --help", 0, "--from"),
        ("experiments.data fetch davs", 2, "davis"),
        ("benchmarks.wallclock --help", 0, "--json"),
        ("benchmarks.interfaces --help", 0, "--json"),
        ("benchmarks.exchange --help", 0, "--json"),
        ("experiments.run --task finger_spn", 2, "finger_spin"),
        ("experiments.run --task finger_spin --algorithm svae", 2, "svea"),
        ("experiments.run --task finger_spin --batch-sise 3", 2, "--batch-size"),
        ("experiments.run --task finger_spin --steps=-5", 2, "steps"),
        ("experiments.run --task finger_spin --steps many", 2, "many"),
        ("experiments.evaluate run --modes colour_hard", 2, "color_hard"),
    ],
)
def test_help_and_flag_errors_import_neither_jax_nor_opengl(command, expected_status, expected_text, tmp_path):
    module, *flags = command.split()
    program = (
        "import runpy, sys; sys.modules.update(jax=None, mujoco=None, dm_control=None, cv2=None);"
        f"sys.argv[1:] = {json.dumps(flags)}; runpy.run_module({module!r}, run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    output = " ".join((result.stdout + result.stderr).replace("│", "").split())
    assert result.returncode == expected_status and expected_text in output and "Traceback" not in output, output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"algorithm": "soda", "clean_weight": 0.9},
            r"read it: svea, tlda, sada, madi, simgrl_s, simgrl_f, simgrl\. It needs a --strong-augmentation",
        ),
        ({"algorithm": "drq", "overlay": "procedural"}, "overlay has no effect on drq"),
        ({"algorithm": "drqv2", "initial_temperature": 0.2}, "initial_temperature has no effect on drqv2"),
        ({"strong_augmentation": "boxes", "overlay_shift": 2}, r"on simgrl\+boxes, .* needs --strong-augmentation shi"),
    ],
)
def test_unread_setting_is_rejected_before_anything_is_written(overrides, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        runs.train_run(tmp_path / "run", **overrides)
    assert not list(tmp_path.iterdir())


def test_command_exits_2_and_names_the_algorithm_that_reads_the_setting(tmp_path):
    flags = runs.make_flags(tmp_path, "--algorithm", "drq", "--sgqn-quantile", 0.8)
    status, _, errors = runs.run_command("experiments.run", *flags)
    assert status == 2 and errors.strip().endswith("these algorithms read it: sgqn."), errors
