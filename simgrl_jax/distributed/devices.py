"""Configures JAX, selects its devices, and builds the mesh."""

import os
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from simgrl_jax.distributed.compilation_cache import configure_compilation_cache
from simgrl_jax.errors import Refusal

BATCH_AXIS = "batch"


def has_nvidia_gpu() -> bool:
    """Whether an NVIDIA GPU is visible to this process, even if JAX cannot use it."""
    return any(Path("/dev").glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def configure_jax() -> None:
    """Sets the options that must be set before a backend is initialized."""
    # Allocating on demand leaves GPU memory for rendering and for other runs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # `full` exceeds JAX's default limit, 75%, on a 16 GB GPU
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    configure_compilation_cache()


def find_devices(kind: str = "auto") -> list[jax.Device]:
    """Initializes JAX and returns all devices of `kind`. Raises `Refusal` if "auto" would ignore an NVIDIA GPU."""
    configure_jax()
    extra = "tpu" if kind == "tpu" else "cuda"
    hint = f"Install the {extra} extra (pip install '.[{extra}]' in the checkout), or pass --device cpu."
    try:
        devices = jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        raise Refusal(f"JAX has no device of kind {kind}: {error}\n{hint}") from None
    if (
        kind == "auto"
        and devices[0].platform == "cpu"
        and has_nvidia_gpu()
        and jax.config.values["jax_platforms"] != "cpu"
    ):
        raise Refusal(f"This machine has an NVIDIA GPU, but JAX finds only {describe_devices(devices)}. {hint}")
    return devices


def describe_devices(devices: Sequence[jax.Device]) -> str:
    return f"{len(devices)} x {devices[0].device_kind}"


def make_mesh(devices: Sequence[jax.Device], count: int = 1, host_count: int = 1) -> Mesh:
    """A mesh of `count` devices, equally many from each host, whose only axis shards the batch."""
    if count > len(devices):
        raise Refusal(
            f"devices is {count}, but JAX finds {describe_devices(devices)}. Set --devices to at most {len(devices)}."
        )
    selected: list[jax.Device] = []
    for process_index in sorted({device.process_index for device in devices}):
        selected += [device for device in devices if device.process_index == process_index][: count // host_count]
    if len(selected) != count:
        raise Refusal(
            f"devices is {count}, which cannot be divided equally among {host_count} hosts. Use {host_count}."
        )
    return Mesh(np.array(selected), (BATCH_AXIS,), axis_types=(jax.sharding.AxisType.Auto,))


def run_test_collective(mesh: Mesh) -> None:
    """Runs an all-reduce, which blocks if the devices of `mesh` cannot communicate."""
    ones = jax.make_array_from_callback((mesh.size,), jax.NamedSharding(mesh, jax.P(BATCH_AXIS)), lambda _: np.ones(1))
    jax.jit(jax.numpy.sum, out_shardings=jax.NamedSharding(mesh, jax.P()))(ones).block_until_ready()
