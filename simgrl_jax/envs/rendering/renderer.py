"""Finds a working OpenGL backend by rendering a test frame in a child process, which isolates driver crashes."""

import dataclasses
import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

from simgrl_jax import processes
from simgrl_jax.envs.simulator_versions import PINNED_INSTALL_COMMAND, check_simulator_versions
from simgrl_jax.errors import Refusal

PROBE_TIMEOUT_SECONDS = 14.0  # There are at most four probes, so the search fails within a minute.
_HEADLESS_PACKAGES = {"egl": "libegl1 and libgl1-mesa-dri, or the GPU driver's EGL library", "osmesa": "libosmesa6"}
_SOFTWARE_NAMES = ("llvmpipe", "softpipe", "swrast", "software")


@dataclasses.dataclass(frozen=True)
class Renderer:
    """An OpenGL backend that has rendered the test frame correctly.

    Attributes:
        backend: The value of `MUJOCO_GL`, such as "egl" or "osmesa".
        name: OpenGL's name for the renderer (`GL_RENDERER`).
        egl_devices: The index of the EGL device of each training GPU. Empty where the backend selects the device.
    """

    backend: str
    name: str
    egl_devices: tuple[int, ...] = ()

    @property
    def is_software(self) -> bool:
        """Whether it renders on the CPU."""
        return any(keyword in self.name.lower() for keyword in _SOFTWARE_NAMES)

    @property
    def device(self) -> str:
        """A description of the device that it renders on, such as "GPU (EGL device 0)"."""
        kind = "CPU" if self.is_software else "GPU"
        return f"{kind} (EGL device {', '.join(map(str, self.egl_devices))})" if self.egl_devices else kind

    def get_worker_environment(self, worker_index: int) -> dict[str, str]:
        """The variables to set before MuJoCo is imported. Workers are assigned to `egl_devices` round-robin."""
        environment = _get_backend_environment(self.backend)
        if self.egl_devices:
            environment["MUJOCO_EGL_DEVICE_ID"] = str(self.egl_devices[worker_index % len(self.egl_devices)])
        return environment


class _Candidate(NamedTuple):
    backend: str
    request: Literal["default", "software"] = "default"


class _ProbeError(Exception):
    pass


def find_renderer(
    prefer: Literal["hardware", "software"] = "hardware", cuda_ordinals: Sequence[int] = (0,)
) -> Renderer:
    """The first backend that renders correctly. If none does, raises `Refusal` with each one's failure.

    "hardware" tries EGL, then OSMesa. "software" tries EGL's software device, then OSMesa, then any EGL device.
    `MUJOCO_GL`, `PYOPENGL_PLATFORM` and `MUJOCO_EGL_DEVICE_ID` narrow the choice, and are never replaced.

    Args:
        cuda_ordinals: The GPUs that hardware EGL renders on, counted among those in `CUDA_VISIBLE_DEVICES`.
    """
    check_simulator_versions()
    failures = []
    for candidate in _list_candidates(prefer):
        try:
            return _probe_candidate(candidate, cuda_ordinals)
        except _ProbeError as failure:
            device = " (software device)" if candidate.request == "software" else ""
            packages = _HEADLESS_PACKAGES.get(candidate.backend)
            hint = f"On Debian or Ubuntu it needs {packages}." if packages else "Without a display, use egl or osmesa."
            failures.append(f"  {candidate.backend}{device} {str(failure).rstrip('.')}. {hint}")
    _check_simulator()
    raise Refusal("\n".join([f"No OpenGL backend could render, with {_format_backend_variables()}.", *failures]))


def _list_candidates(prefer: str) -> list[_Candidate]:
    backend, platform = os.environ.get("MUJOCO_GL"), os.environ.get("PYOPENGL_PLATFORM")
    if backend and platform and backend != platform and {backend, platform} & _HEADLESS_PACKAGES.keys():
        raise Refusal(f"{_format_backend_variables()} contradict each other. Unset one of them, or make them equal.")
    if not backend and sys.platform != "linux":
        backend = "glfw"  # dm_control's own default.
    selected_backend = backend or platform
    if prefer == "software" and "MUJOCO_EGL_DEVICE_ID" not in os.environ:
        candidates = [_Candidate("egl", "software"), _Candidate("osmesa"), _Candidate("egl")]
    else:
        candidates = [_Candidate("egl"), _Candidate("osmesa")]
    if not selected_backend:
        return candidates
    return [candidate for candidate in candidates if candidate.backend == selected_backend] or [
        _Candidate(selected_backend)
    ]


def _get_backend_environment(backend: str) -> dict[str, str]:
    # Without the second variable, dm_control passes each OSMesa call to another thread.
    environment = {"MUJOCO_GL": backend, "DISABLE_RENDER_THREAD_OFFLOADING": "1"}
    if backend in _HEADLESS_PACKAGES:
        environment["PYOPENGL_PLATFORM"] = backend
    return environment


def _probe_candidate(candidate: _Candidate, cuda_ordinals: Sequence[int]) -> Renderer:
    output = _run_probe([candidate.request, *map(str, cuda_ordinals)], _get_backend_environment(candidate.backend))
    report = json.loads(output.splitlines()[-1])
    return Renderer(candidate.backend, report["name"], tuple(report["egl_devices"]))


def _run_probe(arguments: list[str], environment: dict[str, str]) -> bytes:
    pipe = subprocess.PIPE
    with processes.start_process(
        "simgrl_jax.envs.rendering.probe", *arguments, environment=environment, stdout=pipe, stderr=pipe
    ) as child:
        try:
            output, errors = child.communicate(timeout=PROBE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise _ProbeError(f"timed out after {PROBE_TIMEOUT_SECONDS:g} s") from None
        finally:
            child.kill()
    if child.returncode != 0:
        raise _ProbeError(processes.describe_exit(child.returncode, errors))
    return output


def _check_simulator() -> None:
    """Raises `Refusal` if dm_control fails even without OpenGL, as it does with an incompatible MuJoCo."""
    try:
        _run_probe(["physics"], {"MUJOCO_GL": "off"})
    except _ProbeError as failure:
        versions = " and ".join(f"{name} {importlib.metadata.version(name)}" for name in ("mujoco", "dm_control"))
        raise Refusal(
            f"{versions} do not work together: a test without OpenGL {failure}\n"
            f"To install compatible versions, run:\n  {PINNED_INSTALL_COMMAND}"
        ) from None


def _format_backend_variables() -> str:
    return " and ".join(f"{name}={os.environ.get(name) or '(unset)'}" for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM"))
