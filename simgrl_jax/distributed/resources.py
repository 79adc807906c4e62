"""The memory and the cores that are available to this process."""

import os
import sys
from pathlib import Path

import jax
import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")


def _read_cgroup_limits() -> list[int]:
    """The bytes left under each cgroup limit of a container or a scheduler, which psutil's value ignores."""
    membership_path, limits = Path("/proc/self/cgroup"), [sys.maxsize]
    membership = membership_path.read_text() if membership_path.exists() else ""
    process_group = Path(membership.rsplit(":", 1)[-1].strip().lstrip("/"))
    for group in (process_group, *process_group.parents):
        limit_path = CGROUP_ROOT / group / "memory.max"
        if limit_path.exists() and (limit := limit_path.read_text().strip()).isdecimal():
            limits.append(int(limit) - psutil.Process().memory_info().rss)
    return limits


def get_free_host_bytes() -> int:
    return min(psutil.virtual_memory().available, *_read_cgroup_limits())


def get_free_device_bytes(device: jax.Device, device_count: int = 1) -> int:
    """The free memory of `device`. The `device_count` CPU devices divide the host's memory equally."""
    if device.platform == "cpu":
        return get_free_host_bytes() // device_count
    stats = device.memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"]


def count_cores() -> int:
    """The number of cores in this process's affinity mask, which a job scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
