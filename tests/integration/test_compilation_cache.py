"""Each case runs in a new process, because JAX opens its compilation cache once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import jax
from simgrl_jax.distributed.devices import configure_jax

configure_jax()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
{setup}
results = [int(jax.jit(lambda x: x * factor)(7)) for factor in (2, 3, 4)]
print(results, events.count("/jax/compilation_cache/cache_hits"), "hits")
"""
FILE_SIZE_LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"


def run_script(cache_directory, setup=""):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"SIMGRL_CACHE_DIR": str(cache_directory), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-B", "-c", SCRIPT.format(setup=setup)]
    return subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_corrupt_entries_are_replaced(tmp_path):
    assert run_script(tmp_path).stdout == "[14, 21, 28] 0 hits\n"
    truncated, empty, _ = (tmp_path / "compiled").glob("*-cache")
    os.truncate(truncated, truncated.stat().st_size // 2)
    os.truncate(empty, 0)
    result = run_script(tmp_path)
    assert result.stdout == "[14, 21, 28] 1 hits\n"
    assert "Warning" not in result.stderr
    assert run_script(tmp_path).stdout == "[14, 21, 28] 3 hits\n"


def test_kill_during_a_write_leaves_no_entry(tmp_path):
    killed = run_script(tmp_path, f"{FILE_SIZE_LIMIT}; import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)")
    assert killed.returncode == -signal.SIGXFSZ
    assert not list((tmp_path / "compiled").glob("jit*"))


@pytest.mark.parametrize("cause", ["File too large", "Not a directory"])
def test_unwritable_cache_warns_once_and_leaves_no_entry(tmp_path, cause):
    if cause == "Not a directory":
        (tmp_path / "cache").touch()
    result = run_script(tmp_path / "cache", FILE_SIZE_LIMIT)
    assert result.stdout == "[14, 21, 28] 0 hits\n"
    assert (result.stderr.count("Warning"), result.stderr.count(cause)) == (1, 1)
    assert not list(tmp_path.rglob("jit*"))
