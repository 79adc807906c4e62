"""Renders camera 0 of a MuJoCo simulation in a mode. Set `Renderer.get_worker_environment` before importing it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import cv2
import mujoco
import numpy as np
from dm_control.mujoco import Camera, Physics

from simgrl_jax.config.modes import GEOMETRIC_MODES, INTENSITIES
from simgrl_jax.data import clips
from simgrl_jax.envs.interface import Scene
from simgrl_jax.envs.modes import Seed
from simgrl_jax.envs.rendering import appearance, procedural_backgrounds
from simgrl_jax.envs.rendering.camera_poses import CameraPose, get_episode_rotation
from simgrl_jax.envs.rendering.chroma_key import get_composite_size, replace_green
from simgrl_jax.envs.rendering.distractions import Distractions

FAST_SHADOW_SIZE = 256
COARSE_SLICES, COARSE_STACKS = 12, 6  # of round geoms, whose triangles dominate the cost of a small frame


class SceneRenderer:
    """Owns the GL context of `physics`, so it must be used only on the thread that constructed it."""

    def __init__(self, physics: Physics, scene: Scene, seed: Seed) -> None:
        self._physics, self._scene, self._seed = physics, scene, seed
        size = scene.frame_size
        self._render_size = get_composite_size(size) if scene.mode.keyed_textures else size
        # The camera creates the GL context, which reads these settings and the textures once.
        visual = physics.model.vis
        visual.global_.offwidth = visual.global_.offheight = self._render_size
        if scene.quality != "stock":
            visual.quality.shadowsize = FAST_SHADOW_SIZE
        if scene.quality == "coarse":
            visual.quality.numslices, visual.quality.numstacks = COARSE_SLICES, COARSE_STACKS
        appearance.apply_green_screen(physics, scene.mode)
        self._distractions = Distractions(physics, scene, seed) if scene.mode.name in INTENSITIES else None
        self._camera = Camera(physics, self._render_size, self._render_size, camera_id=0)
        # Segmentation ids cannot be averaged, so masks are rendered at the frame's own size.
        self._mask_camera = self._camera if size == self._render_size else Camera(physics, size, size, camera_id=0)
        self._backgrounds: Iterator[np.ndarray] | None = None
        self._camera_rotation: np.ndarray | None = None

    def start_episode(self, episode: int, next_frame: int = 0) -> None:
        """Applies the mode for `episode`, whose initial state the physics must have. A clip starts at `next_frame`."""
        mode, size = self._scene.mode, self._render_size
        if self._distractions:
            self._distractions.start_episode(episode, self._get_camera_pose())
        elif mode.name in GEOMETRIC_MODES:
            self._camera_rotation = get_episode_rotation(mode.name, self._scene.task.domain, self._seed, episode)
        elif mode.name in appearance.COLOR_MODES:
            appearance.set_colors(self._physics, appearance.sample_episode_colors(mode.name, self._seed, episode))
        elif isinstance(clip := mode.get_background(episode), Path):
            self._backgrounds = clips.stream_frames(clip, size, next_frame)
        elif clip is not None:
            self._backgrounds = procedural_backgrounds.stream_frames(clip, size, next_frame)

    def render(self, control_steps: int = 0) -> np.ndarray:
        """The episode's next frame, uint8 (H, W, 3). Only the distracting modes depend on `control_steps`."""
        if self._distractions:
            self._distractions.apply_appearance(control_steps)
        with self._perturb_camera(control_steps):
            frame = self._camera.render().copy()  # The camera reuses its buffer.
        if self._backgrounds is None:
            return frame
        frame, size = replace_green(frame, next(self._backgrounds)), self._scene.frame_size
        return cv2.resize(frame, (size, size), interpolation=cv2.INTER_AREA)

    def render_mask(self, control_steps: int = 0) -> np.ndarray:
        """The pixels that show a geom of any body except the world body, bool (H, W)."""
        with self._perturb_camera(control_steps):
            ids, types = np.moveaxis(self._mask_camera.render(segmentation=True), -1, 0)
        # Tendons and sites reuse the ids of geoms.
        return (types == mujoco.mjtObj.mjOBJ_GEOM.value) & np.isin(ids, np.flatnonzero(self._physics.model.geom_bodyid))

    def close(self) -> None:
        self._backgrounds = None
        self._physics.free()

    @contextlib.contextmanager
    def _perturb_camera(self, control_steps: int) -> Iterator[None]:
        """Applies the mode's camera pose within the block, so that repeated renders do not accumulate it."""
        default_pose = self._get_camera_pose()
        if self._distractions:
            self._set_camera_pose(self._distractions.get_camera_pose(control_steps, default_pose))
        elif self._camera_rotation is not None:
            self._set_camera_pose(default_pose._replace(rotation=default_pose.rotation @ self._camera_rotation))
        yield
        self._set_camera_pose(default_pose)

    def _get_camera_pose(self) -> CameraPose:
        data = self._physics.data.ptr
        return CameraPose(data.cam_xpos[0].copy(), data.cam_xmat[0].reshape(3, 3).copy())

    def _set_camera_pose(self, pose: CameraPose) -> None:
        data = self._physics.data.ptr
        data.cam_xpos[0], data.cam_xmat[0] = pose.position, pose.rotation.ravel()
