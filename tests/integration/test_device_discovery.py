"""The child process in which a local sweep discovers the devices."""

import pytest

from simgrl_jax.errors import Refusal
from simgrl_jax.sweeps.device_discovery import inspect_machine

# Simulates two GPUs. Like real ones, they are hidden when JAX_PLATFORMS is cpu.
TWO_GPUS = """
import types, jax
if jax.config.jax_platforms != "cpu":
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 5000})
    jax.devices = lambda kind: [gpu, gpu]
"""


@pytest.mark.parametrize(("platforms", "expected"), [(None, ("gpu", (5000, 5000))), ("cpu", ("cpu", ()))])
def test_discovery_uses_the_jax_platforms_of_the_runs(platforms, expected, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(TWO_GPUS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    if platforms:
        monkeypatch.setenv("JAX_PLATFORMS", platforms)
    machine = inspect_machine("auto")
    assert (machine.platform, machine.gpu_bytes) == expected


def test_missing_device_type_is_rejected():
    with pytest.raises(Refusal, match=r"no device .*tpu"):
        inspect_machine("tpu")
