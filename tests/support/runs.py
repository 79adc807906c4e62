"""Small real runs, in this process or as commands in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import simgrl_jax
from simgrl_jax.file_io import read_rows

TASK = "cartpole_swingup"  # Its reward is dense, so any change of behavior changes the return.
ROOT = Path(__file__).parents[2]


def make_config(run_dir, **overrides):
    return simgrl_jax.Config(**{"task": TASK, "preset": "debug", "run_dir": run_dir, "device": "cpu"} | overrides)


def train_run(run_dir, **overrides):
    return simgrl_jax.train(make_config(run_dir, **overrides))


def start_process(program, *flags, cwd=None, **options):
    """Starts Python with `program`, which is "-m <module>" or "-c <source>". `options` are those of `Popen`."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen(
        [sys.executable, *program.split(" ", 1), *map(str, flags)], cwd=cwd, env=environment, text=True, **options
    )


def run_command(module, *flags, cwd=None):
    """The exit status, standard output and standard error."""
    process = start_process(f"-m {module}", *flags, cwd=cwd)
    output, errors = process.communicate(timeout=300)
    return process.returncode, output, errors


def make_flags(run_dir, *additional_flags):
    return "--task", TASK, "--preset", "debug", "--device", "cpu", "--run-dir", run_dir, *additional_flags


def read_log(run_dir, name):
    """The rows of `<name>.jsonl`, without `elapsed_seconds`."""
    return [
        {key: value for key, value in row.items() if key != "elapsed_seconds"}
        for row in read_rows(run_dir / f"{name}.jsonl")
    ]


def read_learned_state(run_dir):
    """The bytes of the policy's arrays, of the newest checkpoint's arrays by stored name, and of the frame chunks."""
    import orbax.checkpoint as ocp

    checkpoint = max((run_dir / "checkpoints").glob("[0-9]*"), key=lambda path: int(path.name))
    arrays = ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(checkpoint / "arrays")
    with np.load(run_dir / "policy.npz") as policy:
        arrays |= {name: policy[name] for name in policy if name != "record"}
    frames = b"".join(path.read_bytes() for path in sorted((run_dir / "checkpoints" / "frames").iterdir()))
    return {name: np.asarray(value).tobytes() for name, value in arrays.items()} | {"frames": frames}


def snapshot_directory(directory):
    """The modification time and the contents of each file but the lock."""
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes())
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }
