"""Selects EGL devices. EGL enumerates them in its own order, and ignores `CUDA_VISIBLE_DEVICES`."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple


class EglDevice(NamedTuple):
    is_software: bool
    cuda_ordinal: int | None  # among the GPUs that `CUDA_VISIBLE_DEVICES` exposes; None for any other device


def query_egl_devices() -> list[EglDevice]:
    """The devices, in the order that `MUJOCO_EGL_DEVICE_ID` indexes. Loads OpenGL, so call it in a child process."""
    from mujoco.egl import egl_ext
    from OpenGL.EGL.EXT.device_query import eglQueryDeviceStringEXT
    from OpenGL.EGL.NV.device_cuda import EGL_CUDA_DEVICE_NV

    # PyOpenGL's wrapper of this function requires an initialized display, which requires a selected device.
    signature = ctypes.CFUNCTYPE(ctypes.c_uint, egl_ext.EGLDeviceEXT, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
    query_attribute = signature(egl_ext.eglGetProcAddress("eglQueryDeviceAttribEXT"))
    devices = []
    for handle in egl_ext.eglQueryDevicesEXT():
        is_software = b"EGL_MESA_device_software" in eglQueryDeviceStringEXT(handle, egl_ext.EGL_EXTENSIONS)
        ordinal = ctypes.c_ssize_t()
        has_ordinal = query_attribute(handle, EGL_CUDA_DEVICE_NV, ordinal)
        egl_ext.eglGetError()  # Clears a failed query's error, which PyOpenGL would raise from the next call.
        devices.append(EglDevice(is_software, ordinal.value if has_ordinal else None))
    return devices


def select_gpu_devices(devices: Sequence[EglDevice], cuda_ordinals: Sequence[int]) -> list[int]:
    """The index in `devices` of each of `cuda_ordinals` that has one."""
    ordinals = [device.cuda_ordinal for device in devices]
    return [ordinals.index(ordinal) for ordinal in cuda_ordinals if ordinal in ordinals]
