"""The search for an OpenGL backend, and the selection of EGL devices."""

import numpy as np
import pytest

from simgrl_jax.envs.rendering import renderer
from simgrl_jax.envs.rendering.egl_devices import EglDevice, select_gpu_devices
from simgrl_jax.envs.rendering.probe import check_test_frame
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal


@pytest.fixture(autouse=True)
def unset_backend_variables(monkeypatch):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "MUJOCO_EGL_DEVICE_ID", "DISPLAY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def set_child_startup_code(tmp_path, monkeypatch):
    """A function that makes child processes run the given code at startup."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(f"import os, sys, time\nGL = os.environ['MUJOCO_GL']\n{code}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")  # `site` runs before a child sets `sys.path`.

    return install


def test_software_renderer_is_found_without_display():
    selected = find_renderer("software")
    assert selected.is_software and selected.device.startswith("CPU")
    assert selected.get_worker_environment(0)["MUJOCO_GL"] == selected.backend


def test_probe_crashes_and_timeouts_are_listed_with_required_packages(set_child_startup_code, monkeypatch):
    monkeypatch.setattr(renderer, "PROBE_TIMEOUT_SECONDS", 2)
    set_child_startup_code(
        "time.sleep(60) if GL == 'osmesa' else os.kill(os.getpid(), 9) if GL == 'egl' else os._exit(0)"
    )
    with pytest.raises(Refusal, match=r"egl was killed by SIGKILL.*libegl1.*\n.*osmesa timed out.*libosmesa6"):
        find_renderer()


def test_invalid_mujoco_gl_is_rejected_without_fallback(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "vulkan")
    with pytest.raises(Refusal, match=r"MUJOCO_GL=vulkan and PYOPENGL_PLATFORM=\(unset\)"):
        find_renderer()


def test_conflicting_backend_variables_are_rejected(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.setenv("PYOPENGL_PLATFORM", "osmesa")
    with pytest.raises(Refusal, match="MUJOCO_GL=egl and PYOPENGL_PLATFORM=osmesa contradict"):
        find_renderer()


def test_incompatible_mujoco_is_rejected_with_versions(set_child_startup_code):
    set_child_startup_code("sys.modules['mujoco'] = type(sys)('mujoco')")
    with pytest.raises(Refusal, match=r"mujoco \d\S+ and dm_control \d\S+ do not work together"):
        find_renderer()


def test_egl_devices_are_selected_by_cuda_ordinal_and_not_by_index():
    devices = [EglDevice(False, None), EglDevice(False, 1), EglDevice(False, 0), EglDevice(True, None)]
    assert select_gpu_devices(devices, [0]) == [2]
    assert select_gpu_devices(devices, [0, 1]) == [2, 1]
    assert select_gpu_devices(devices[3:], [0]) == []


def test_workers_render_on_the_egl_devices_of_the_requested_gpus(set_child_startup_code):
    # The real software device has index 0, and is reported as the second GPU.
    set_child_startup_code(
        "from simgrl_jax.envs.rendering import egl_devices as e\n"
        "e.query_egl_devices = lambda: [e.EglDevice(False, 1), e.EglDevice(False, 2), e.EglDevice(False, 0)]"
    )
    selected = find_renderer("hardware", [1, 0])
    assert selected.device.endswith("(EGL device 0, 2)")
    assert [selected.get_worker_environment(index)["MUJOCO_EGL_DEVICE_ID"] for index in range(3)] == ["0", "2", "0"]


def test_an_egl_device_that_the_user_selected_is_kept(monkeypatch):
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "0")
    assert find_renderer("hardware", [3]).egl_devices == (0,)


@pytest.mark.parametrize("max_value", [0, 255])
def test_blank_and_noisy_frames_fail_the_probe(max_value):
    with pytest.raises(SystemExit, match="blank or noisy"):
        check_test_frame(np.random.default_rng(0).integers(max_value + 1, size=(32, 32, 3), dtype=np.uint8))
