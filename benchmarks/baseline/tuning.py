"""Device-specific settings of the tuned variant."""

import ctypes
import platform

import torch

from benchmarks.baseline.layers import ComputeConfig

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_TENSOR_CORE_ROW_BYTES = 16


def make_tuned_compute_config(dtype: torch.dtype, device: torch.device) -> ComputeConfig:
    alignment = _TENSOR_CORE_ROW_BYTES // dtype.itemsize if device.type == "cuda" else 1
    return ComputeConfig(dtype, channels_last=True, alignment=alignment)


def should_compile_by_default(device: torch.device) -> bool:
    """Returns False for a CPU, where oneDNN's convolutions dominate: compilation takes minutes and gives no speedup."""
    return device.type == "cuda"


def configure_process(device: torch.device, *, tuned: bool) -> None:
    """Sets process-wide options. The allocator options are irreversible, so time each variant in its own process."""
    if device.type == "cuda":
        # Both are off by default. Convolutions use TF32 in both variants.
        torch.backends.cudnn.benchmark = tuned
        torch.backends.cuda.matmul.allow_tf32 = tuned
    elif tuned and platform.libc_ver()[0] == "glibc":
        # By default glibc returns large blocks to the kernel, so every activation would incur page faults.
        for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, 2**31 - 1)
