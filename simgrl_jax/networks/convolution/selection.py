"""Selects the convolution kernels for a device."""

import functools

import jax

from simgrl_jax.networks.convolution.cpu import CpuKernels
from simgrl_jax.networks.convolution.kernels import Kernels

MIN_HOPPER_JAX_VERSION = (0, 11, 2)  # the first release with all the Pallas features that the Hopper kernels use


@functools.cache
def choose_kernels(name: str, device: jax.Device, precision: str) -> Kernels:
    """Returns the kernels for `device` and `precision`. `name` is the value of the `kernels` setting."""
    if name == "auto" and device.platform == "cpu":
        return CpuKernels()
    is_hopper = getattr(device, "compute_capability", None) == "9.0"
    if name == "xla" or not is_hopper or precision != "bfloat16" or jax.__version_info__ < MIN_HOPPER_JAX_VERSION:
        return Kernels()
    from simgrl_jax.networks.convolution.hopper import HopperKernels  # Pallas is slow to import

    kernels = HopperKernels(device.core_count)
    with jax.default_device(device):
        kernels.verify_against_xla()
    return kernels
