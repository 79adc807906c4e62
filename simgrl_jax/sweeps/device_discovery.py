"""Finds this machine's devices. JAX holds a device until its process exits, so a child process queries them."""

import dataclasses
import json
import os
import subprocess
import sys

from simgrl_jax import processes
from simgrl_jax.distributed.devices import find_devices
from simgrl_jax.distributed.resources import count_cores, get_free_host_bytes
from simgrl_jax.errors import Refusal

MEMORY_FRACTION_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
DEPRECATED_MEMORY_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX raises an error if both are set


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    gpu_bytes: tuple[int, ...]  # the total memory of each GPU
    free_host_bytes: int
    core_count: int

    @property
    def default_parallel_count(self) -> int:
        """A run uses one core for updates, and at least one for rendering."""
        return max(self.core_count // 2, len(self.gpu_bytes), 1)


def inspect_machine(device_type: str) -> Machine:
    """`device_type` is a value of the setting `device`."""
    platform, gpu_bytes = "cpu", []
    if device_type != "cpu":
        environment = {"JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS")}  # the value that the runs inherit
        with processes.start_process(
            __name__, device_type, environment=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            stdout, stderr = process.communicate()
        if process.returncode:
            raise Refusal(f"The device discovery process {processes.describe_exit(process.returncode, stderr)}")
        result = json.loads(stdout.splitlines()[-1])
        if "error" in result:
            raise Refusal(result["error"])
        platform, gpu_bytes = result["platform"], result["gpu_bytes"]
    return Machine(platform, tuple(gpu_bytes), get_free_host_bytes(), count_cores())


def _query_devices(device_type: str) -> dict[str, object]:
    os.environ.pop(DEPRECATED_MEMORY_FRACTION_VARIABLE, None)
    os.environ.update({MEMORY_FRACTION_VARIABLE: "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    try:
        devices = find_devices(device_type)
    except Refusal as error:
        return {"error": str(error)}
    gpu_bytes = [device.memory_stats()["bytes_limit"] for device in devices if device.platform == "gpu"]
    return {"platform": devices[0].platform, "gpu_bytes": gpu_bytes}


if __name__ == "__main__":
    print(json.dumps(_query_devices(sys.argv[1])))
