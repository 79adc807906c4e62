"""The child process of `find_renderer`: renders a test frame, and prints the renderer's name as a line of JSON.

With the argument `software` it uses Mesa's software device of EGL. With `physics` it only builds a simulation.
Further arguments are the CUDA ordinals of the GPUs to render on.
"""

import json
import os
import sys

import numpy as np

from simgrl_jax.envs.rendering.egl_devices import query_egl_devices, select_gpu_devices

# A red box over the left half of a blue sky, lit evenly.
_TEST_SCENE_XML = """
<mujoco>
  <visual>
    <global offwidth="32" offheight="32"/>
    <quality shadowsize="0" numslices="4" numstacks="2" numquads="1"/>
    <headlight ambient="1 1 1" diffuse="0 0 0" specular="0 0 0"/>
  </visual>
  <asset><texture type="skybox" builtin="flat" rgb1="0 0 1" rgb2="0 0 1" width="8" height="8"/></asset>
  <worldbody>
    <camera pos="0 0 1"/>
    <geom type="box" pos="-1 0 0" size="1 1 .01" rgba="1 0 0 1"/>
  </worldbody>
</mujoco>
"""


def check_test_frame(frame: np.ndarray) -> None:
    """Exits unless the uint8 (32, 32, 3) frame shows the scene."""
    errors = np.abs([frame[:, :14] - np.array([255, 0, 0]), frame[:, 18:] - np.array([0, 0, 255])])
    if errors.max() > 32:
        sys.exit("the test frame is blank or noisy")


def select_egl_devices(request: str, cuda_ordinals: list[int]) -> list[int]:
    """The indices of the EGL devices to render on. Empty where dm_control's own choice applies."""
    if os.environ["MUJOCO_GL"] != "egl":
        return []
    if selected := os.environ.get("MUJOCO_EGL_DEVICE_ID"):
        return [int(selected)]
    devices = query_egl_devices()
    if request == "software":
        indices = [index for index, device in enumerate(devices) if device.is_software]
        return indices[:1] or sys.exit("EGL has no software device")
    return select_gpu_devices(devices, cuda_ordinals)


def main(request: str, cuda_ordinals: list[int]) -> None:
    # dm_control selects its EGL device when it is imported.
    if egl_devices := select_egl_devices(request, cuda_ordinals):
        os.environ["MUJOCO_EGL_DEVICE_ID"] = str(egl_devices[0])
    from dm_control.mujoco import Physics

    physics = Physics.from_xml_string(_TEST_SCENE_XML)
    if request == "physics":
        return
    check_test_frame(physics.render(32, 32, camera_id=0))
    from OpenGL import GL

    with physics.contexts.gl.make_current() as context:
        name = context.call(GL.glGetString, GL.GL_RENDERER).decode()
    physics.free()
    print(json.dumps({"name": name, "egl_devices": egl_devices}))


if __name__ == "__main__":
    main(sys.argv[1], list(map(int, sys.argv[2:])))
