"""Camera poses: the fixed rotations of DMC-GB2, and the random walk of the Distracting Control Suite."""

from typing import NamedTuple

import mujoco
import numpy as np

from simgrl_jax.envs.modes import Seed

_ROTATION_COUNT = 100
# The minimum and maximum angle of a hard shift about the camera's y and x axes, in degrees.
_SHIFT_LIMITS = {
    "ball_in_cup": ((-6, 6), (-6, 12)),
    "cartpole": ((-8, 8), (-10, 10)),
    "cheetah": ((-10, 10), (-10, 10)),
    "finger": ((-6, 6), (-6, 12)),
    "walker": ((-10, 10), (-10, 10)),
}


class CameraPose(NamedTuple):
    position: np.ndarray  # (3,)
    rotation: np.ndarray  # (3, 3): its columns are the camera's axes, and it looks along -z.


def get_episode_rotation(mode_name: str, domain: str, seed: Seed, episode: int) -> np.ndarray:
    """The rotation, (3, 3), that multiplies the camera's from the right in an episode of a geometric mode."""
    index = np.random.RandomState(seed).permutation(_ROTATION_COUNT)[(episode - 1) % _ROTATION_COUNT]
    is_easy = mode_name.endswith("_easy")
    y_degrees = x_degrees = z_degrees = 0.0
    if "rotate" in mode_name:
        z_degrees = (90 if is_easy else 180) * (2 * index / _ROTATION_COUNT - 1)
    if "shift" in mode_name:
        (left, right), (low, high) = np.divide(_SHIFT_LIMITS[domain], 1.5 if is_easy else 1)
        corner_indices = np.linspace(0, _ROTATION_COUNT, 5)
        y_degrees = np.interp(index, corner_indices, [left, right, right, left, left])
        x_degrees = np.interp(index, corner_indices, [low, low, high, high, low])
    return _compose_rotations("yxz", np.radians([y_degrees, x_degrees, z_degrees]))


class CameraRandomWalk:
    """A random walk of the camera's position and roll around its default pose, with a fixed look-at point.

    A tracking camera moves relative to the body. `center` is the body's center of mass, and `default_pose` is the pose
    of the unperturbed camera.
    """

    def __init__(
        self,
        default_pose: CameraPose,
        center: np.ndarray,
        is_tracking: bool,
        intensity: float,
        rng: np.random.RandomState,
    ) -> None:
        self._is_tracking, self._intensity, self._rng = is_tracking, intensity, rng
        self._initial_target = _compute_look_at_point(default_pose, center)
        azimuth, polar, radius = _to_spherical(default_pose.position - center * is_tracking)
        self._scale = radius / 4
        self._max_angle = angle = np.pi * intensity / 2
        self._max_roll_rate = np.pi * intensity / 50
        # In front of the scene and above the floor.
        self._low = np.array([max(azimuth - angle, -np.pi), max(polar - angle, 0), radius * (1 - 0.5 * intensity)])
        self._high = np.array([min(azimuth + angle, 0), min(polar + angle, np.pi / 2), radius * (1 + 1.5 * intensity)])

        self._offset = _to_cartesian(rng.uniform(self._low, self._high))
        self._roll = rng.uniform(-angle, angle)
        direction = rng.standard_normal(3)
        self._velocity = direction / np.linalg.norm(direction) * rng.uniform(0, 0.4 * intensity)
        self._roll_rate = rng.uniform(-self._max_roll_rate, self._max_roll_rate)
        self.step()

    def step(self) -> None:
        speed_scale = self._intensity * self._scale
        velocity = self._velocity + 0.1 * speed_scale * self._rng.standard_normal(3)
        velocity *= min(1, 0.4 * speed_scale / np.linalg.norm(velocity))
        offset = _to_cartesian(_to_spherical(self._offset + velocity).clip(self._low, self._high))
        self._offset, self._velocity = offset, offset - self._offset

        rate = self._roll_rate + np.pi * self._intensity / 300 * self._rng.standard_normal()
        roll = _clip_magnitude(self._roll + _clip_magnitude(rate, self._max_roll_rate), self._max_angle)
        self._roll, self._roll_rate = roll, roll - self._roll

    def get_pose(self, default_pose: CameraPose, center: np.ndarray) -> CameraPose:
        position = self._offset + center * self._is_tracking
        x, y, z = (
            _compute_look_at_point(default_pose, center) if self._is_tracking else self._initial_target
        ) - position
        angles = -np.arctan2(x, y), np.pi / 2 + np.arctan2(z, np.hypot(x, y)), self._roll
        return CameraPose(position, _compose_rotations("zxz", np.array(angles)))


def _compute_look_at_point(camera: CameraPose, center: np.ndarray) -> np.ndarray:
    """The point on the camera's axis that is at the distance of `center`."""
    return camera.position - np.linalg.norm(camera.position - center) * camera.rotation[:, 2]


def _clip_magnitude(value: float, limit: float) -> float:
    return max(-limit, min(value, limit))


def _to_spherical(point: np.ndarray) -> np.ndarray:
    """The azimuth, the polar angle from +z, and the radius of `point`."""
    x, y, z = point
    return np.array([np.arctan2(y, x), np.arctan2(np.hypot(x, y), z), np.linalg.norm(point)])


def _to_cartesian(spherical: np.ndarray) -> np.ndarray:
    azimuth, polar, radius = spherical
    return radius * np.array([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])


def _compose_rotations(axes: str, radians: np.ndarray) -> np.ndarray:
    """The product, from left to right, of right-handed rotations about three axes."""
    quaternion, matrix = np.empty(4), np.empty(9)
    mujoco.mju_euler2Quat(quaternion, radians, axes)
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)
