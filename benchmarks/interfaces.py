"""python -m benchmarks.interfaces"""

import dataclasses
import importlib
import os
import statistics
import tempfile
from pathlib import Path
from typing import Literal

from benchmarks.timing import format_spread, get_processor_name
from simgrl_jax import commands
from simgrl_jax.data.directories import get_data_directory
from simgrl_jax.file_io import Row

Group = Literal["augment", "replay", "environments", "photographs", "runs", "report"]


@dataclasses.dataclass(frozen=True)
class Flags:
    """Times each public interface, on a small and a large input."""

    groups: tuple[Group, ...] = ("augment", "replay", "environments", "photographs", "runs", "report")
    """The groups of cases. replay needs 11 GB of device memory. augment also times dm_pix where it is installed."""
    json: bool = False
    """Print only the rows on standard output, as JSON."""


def run_benchmark(flags: Flags) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        os.environ["SIMGRL_DATA_DIR"] = str(get_data_directory())  # Its default is inside the cache directory.
        os.environ["SIMGRL_CACHE_DIR"] = f"{scratch_directory}/cache"  # starts empty, and isolates the user's cache
        from simgrl_jax.distributed.devices import describe_devices, find_devices
        from simgrl_jax.distributed.resources import count_cores

        device = describe_devices(find_devices()[:1])
        print(f"{device}, with {count_cores()} cores of {get_processor_name()}. Medians, with half their range.")
        for group in flags.groups:
            module = importlib.import_module(f"benchmarks.cases.{group}")
            for name, size, samples in module.generate_cases(Path(scratch_directory)):
                print(f"{name:<46}{size:<34}{format_spread(samples)}", flush=True)
                seconds = statistics.median(samples)
                rows.append({"name": name, "input": size, "seconds": seconds, "samples": samples, "device": device})
    return rows


if __name__ == "__main__":
    commands.run_command(Flags, run_benchmark, "benchmarks.interfaces")
