"""The Distracting Control Suite (Stone et al., 2021) as in DMControl-GB: dynamic camera, colors and skybox."""

from collections.abc import Iterator
from pathlib import Path

import mujoco
import numpy as np
from dm_control.mujoco import Physics

from simgrl_jax.config.modes import INTENSITIES
from simgrl_jax.data import davis
from simgrl_jax.envs.interface import Scene, derive_episode_seeds
from simgrl_jax.envs.modes import Seed
from simgrl_jax.envs.rendering import appearance
from simgrl_jax.envs.rendering.camera_poses import CameraPose, CameraRandomWalk

CONTROL_STEPS_PER_UPDATE = 2
_SKYBOX_SIZES = (100, 200, 400, 800)  # The last is the suite's, and the others are its mipmaps.
_SKYBOX_SCALE = 2.35  # The approximate width of a skybox face, relative to the part that the camera sees.
_OPAQUE_FLOOR_DOMAINS = ("cheetah", "walker")


class Distractions:
    """A function of the seed, the episode number and the control step. Construct it before the camera."""

    def __init__(self, physics: Physics, scene: Scene, seed: Seed) -> None:
        self._physics, self._mode, self._seed = physics, scene.mode, seed
        self._intensity = INTENSITIES[scene.mode.name]
        model = physics.model.ptr
        model.material("grid").rgba[3] = 1 if scene.task.domain in _OPAQUE_FLOOR_DOMAINS else 0.3
        self._color_bounds = [np.clip(model.mat_rgba[:, :3] + sign * self._intensity, 0, 1) for sign in (-1, 1)]

        # The skybox is uploaded for each frame, at a cost proportional to its area.
        min_size = np.inf if scene.quality == "stock" else _SKYBOX_SCALE * scene.frame_size
        self._skybox_size = next((size for size in _SKYBOX_SIZES if size >= min_size), _SKYBOX_SIZES[-1])
        texture_id = model.texture("skybox").id
        model.tex_width[texture_id] = model.tex_height[texture_id] = (
            self._skybox_size
        )  # MuJoCo repeats a square on all six faces.

    def start_episode(self, episode: int, default_pose: CameraPose) -> None:
        """Samples the distractions of `episode`. The physics must be in its initial state."""
        seeds = derive_episode_seeds(self._seed, episode, 3)
        camera_rng, self._color_rng, skybox_rng = map(np.random.RandomState, seeds)
        is_tracking = self._physics.model.cam_mode[0] != mujoco.mjtCamLight.mjCAMLIGHT_FIXED.value
        self._camera_walk = CameraRandomWalk(
            default_pose, self._physics.data.subtree_com[1], is_tracking, self._intensity, camera_rng
        )
        self._colors = self._color_rng.uniform(*self._color_bounds)

        video = self._mode.get_background(episode, self._seed)
        assert isinstance(video, Path)
        frames = list(davis.list_frames(video))
        indices = generate_ping_pong_indices(len(frames), skybox_rng.randint(len(frames)), skybox_rng.choice([-1, 1]))
        self._frame_paths = (frames[index] for index in indices)
        self._frame_path = next(self._frame_paths)
        self._update_count = 0

    def get_camera_pose(self, control_steps: int, default_pose: CameraPose) -> CameraPose:
        self._advance_to_step(control_steps)
        return self._camera_walk.get_pose(default_pose, self._physics.data.subtree_com[1])

    def apply_appearance(self, control_steps: int) -> None:
        """Writes the material colors and the skybox for `control_steps` to the model."""
        self._advance_to_step(control_steps)
        self._physics.model.mat_rgba[:, :3] = self._colors
        appearance.replace_texture(self._physics, "skybox", davis.read_frame(self._frame_path, self._skybox_size))

    def _advance_to_step(self, control_steps: int) -> None:
        while self._update_count < control_steps // CONTROL_STEPS_PER_UPDATE:
            self._camera_walk.step()
            change = 0.03 * self._intensity * self._color_rng.standard_normal(self._colors.shape)
            self._colors = np.clip(self._colors + change, *self._color_bounds)
            self._frame_path = next(self._frame_paths)
            self._update_count += 1


def generate_ping_pong_indices(count: int, index: int, direction: int) -> Iterator[int]:
    """Yields indices of `count` frames forward and backward. As in the suite, the last frame appears twice."""
    while True:
        yield index
        index += direction
        if index <= 0:
            index, direction = 0, 1
        elif index >= count:
            index, direction = count - 1, -1
