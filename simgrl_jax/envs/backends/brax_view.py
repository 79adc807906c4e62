"""The worker side of the Brax backend: renders the poses that `brax_batch` simulates, with the Control Suite's assets.

Brax defines no pixel observation, and half its models have no camera or skybox. With the suite's skybox, floor and
materials, the color and video modes have the same effect as in the suite.
"""

import contextlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import numpy as np
from dm_control.mujoco import Physics, wrapper
from dm_control.suite import common

from simgrl_jax.envs.interface import LoadRequest, Pose, Scene
from simgrl_jax.envs.modes import Seed
from simgrl_jax.envs.rendering.scene_renderer import SceneRenderer

# Each camera's position and look-at point. Those of a tracking camera are relative to the torso.
_TRACKING_CAMERAS = {
    "ant": ((0, -2.8, 2), (0, 0, -0.1)),
    "halfcheetah": ((0, -3, 0.3), (0, 0, 0)),
    "hopper": ((0, -2.6, -0.2), (0, 0, -0.5)),
    "humanoid": ((1.2, -2.4, 0), (0, 0, -0.45)),
    "humanoidstandup": ((0.3, -3, 0.7), (0.3, 0, 0.1)),
    "walker2d": ((0, -2.6, -0.2), (0, 0, -0.5)),
}
_FIXED_CAMERAS = {
    "inverted_double_pendulum": ((0, -3.2, 0.6), (0, 0, 0.5)),
    "inverted_pendulum": ((0, -2.8, 0.4), (0, 0, 0.25)),
    "pusher": ((0.3, 0.9, 1.4), (0.3, -0.25, -0.2)),
    "reacher": ((0, -0.001, 0.75), (0, 0, 0)),
}
# The floor plane is infinite. MuJoCo would render it with a white horizon, which the chroma key does not remove. So a
# finite floor tracks the camera, in multiples of its texture's period.
_TRACKING_FLOOR_SIZE, _FLOOR_PERIOD = (24, 24, 2), 2
_BRAX_BODY_COLOR = (0.4, 0.33, 0.26, 1)
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1)  # MuJoCo's default, which selects the material's color


class BraxView:
    """Renders one environment of a `BraxBatch`."""

    def __init__(self, scene: Scene, seed: Seed) -> None:
        self.physics = Physics.from_model(wrapper.MjModel(_build_model(scene.task.task)))
        self._scene_renderer = SceneRenderer(self.physics, scene, seed)
        self._is_tracking = scene.task.task in _TRACKING_CAMERAS
        self._expected_step: tuple[int, int] | None = None

    def render_poses(self, poses: Sequence[Pose]) -> list[np.ndarray]:
        return [self.render_pose(pose) for pose in poses]

    def render_pose(self, pose: Pose) -> np.ndarray:
        """The frame of a pose, uint8 (H, W, 3)."""
        model, data = self.physics.model.ptr, self.physics.data.ptr
        data.qpos[:] = pose.qpos
        for update_positions in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            update_positions(model, data)
        if self._is_tracking:
            data.geom("floor").xpos[:2] = _FLOOR_PERIOD * np.round(data.subtree_com[1, :2] / _FLOOR_PERIOD)
        if (pose.episode, pose.agent_steps) != self._expected_step:
            self._scene_renderer.start_episode(pose.episode, next_frame=pose.agent_steps)
        self._expected_step = pose.episode, pose.agent_steps + 1
        return self._scene_renderer.render()

    def render_mask(self) -> np.ndarray:
        return self._scene_renderer.render_mask()

    def close(self) -> None:
        self._scene_renderer.close()


def load_environments(requests: Sequence[LoadRequest], exit_stack: contextlib.ExitStack) -> list[BraxView]:
    return [exit_stack.enter_context(contextlib.closing(BraxView(each.scene, each.seed))) for each in requests]


def _build_model(name: str) -> mujoco.MjModel:
    package = importlib.util.find_spec("brax")  # Importing it would load JAX.
    assert package and package.origin
    file = Path(package.origin).parent / "envs" / "assets" / f"{name.replace('halfcheetah', 'half_cheetah')}.xml"
    root = ElementTree.parse(file).getroot()
    for parent in list(root.iter()):
        parent.attrib.pop("material", None)
        parent[:] = [child for child in parent if child.tag not in ("asset", "camera", "light", "visual")]
    for asset_name in ("skybox", "materials", "visual"):
        ElementTree.SubElement(root, "include", file=f"./common/{asset_name}.xml")
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, "unicode"), include=dict(common.ASSETS))

    is_tracking = name in _TRACKING_CAMERAS
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            geom.material, geom.rgba = "grid", _DEFAULT_RGBA
            geom.size = _TRACKING_FLOOR_SIZE if is_tracking else geom.size
        elif geom.name == "target":  # the reacher's, which Brax colors like the arm
            geom.material, geom.rgba = "target", _DEFAULT_RGBA
        elif np.allclose(geom.rgba, _BRAX_BODY_COLOR):
            geom.material, geom.rgba = "self", _DEFAULT_RGBA

    position, target = np.array((_TRACKING_CAMERAS | _FIXED_CAMERAS)[name])
    parent_body = spec.worldbody.first_body() if is_tracking else spec.worldbody
    mode = mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM if is_tracking else mujoco.mjtCamLight.mjCAMLIGHT_FIXED
    parent_body.add_light(pos=(0, 0, 3), mode=mode)
    right = np.cross(target - position, (0, 0, 1))
    parent_body.add_camera(pos=position, xyaxes=[*right, *np.cross(right, target - position)], mode=mode)
    return spec.compile()
