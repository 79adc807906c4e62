"""Child processes: their import path and environment, and their detection of the parent's exit."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import runs

from simgrl_jax import processes


def test_child_gets_import_path_arguments_and_environment(tmp_path, monkeypatch):
    directory = tmp_path / "10:00"
    directory.mkdir()
    (directory / "report_state.py").write_text(
        "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    )
    monkeypatch.syspath_prepend(directory)
    environment = {"JAX_PLATFORMS": None, "OMP_NUM_THREADS": "2"}
    with processes.start_process("report_state", "a b", environment=environment, stdout=subprocess.PIPE) as child:
        arguments, variables = json.load(child.stdout)
    assert (arguments, variables["OMP_NUM_THREADS"], variables["LP_NUM_THREADS"]) == (["a b"], "2", "0")
    assert "JAX_PLATFORMS" not in variables


def test_import_path_ends_with_the_parent_directory_of_the_package():
    assert Path(processes.get_import_path()[-1]) == runs.ROOT


def test_callback_runs_at_once_if_the_parent_has_already_exited():
    called = threading.Event()
    processes.call_on_parent_exit(os.getpid(), called.set)  # Any id but the current parent's.
    assert called.wait(60)


def test_callback_runs_after_the_parent_is_killed():
    child_code = """
import os, sys, threading
from simgrl_jax.processes import call_on_parent_exit
parent_id, called = int(sys.argv[1]), threading.Event()
call_on_parent_exit(parent_id, called.set)
print(called.wait(0.5), flush=True)
print(called.wait(60), os.getppid() == parent_id)
"""
    parent_code = "import os, subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1], str(os.getpid())])"
    command = [sys.executable, "-c", parent_code, child_code]
    with subprocess.Popen(command, cwd=runs.ROOT, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "False\n"
        parent.kill()
        assert parent.stdout.read() == "True False\n"
