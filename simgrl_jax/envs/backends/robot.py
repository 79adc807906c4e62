"""The backend of the robot tasks of Jangir et al. (2022), as configured by SGQN (Bertoin et al., 2022).

The model is `robot.xml`. The arm has no actuators: its last link is welded to the mocap body `command`, which each
action moves.
"""

import abc
import contextlib
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import cv2
import mujoco
import numpy as np
from dm_control.mujoco import Physics, wrapper
from dm_control.rl import control
from dm_env import specs

from simgrl_jax.envs.backends.control_env import ControlEnv
from simgrl_jax.envs.interface import LoadRequest, Scene
from simgrl_jax.envs.rendering.appearance import get_texels

EPISODE_STEPS = 50
_PHYSICS_STEPS, _SETTLING_STEPS = 20, 200
_ACTION_SCALE = 0.05  # meters from the hand to the commanded position, for an action of 1
_WORKSPACE = np.array([(1.40, 0.15, 0.6), (1.70, 0.45, 1.0)])
_WRIST_HEIGHT = 0.16  # of the last link above the grasp point


class _Appearance(NamedTuple):
    tint: tuple[float, float, float]  # of floor, pedestal and sky
    table_color: tuple[float, float, float]  # the mean color of the table's surface
    noise_std: float  # the standard deviation of its brightness
    blur_sigma: float  # of the Gaussian blur of its noise, in texels of about 5 mm


_APPEARANCES = {
    "train": _Appearance((1, 1, 1), (1, 1, 1), 0, 1),
    "test1": _Appearance((1, 0.5, 1), (0.74, 0.62, 0.49), 0.12, 1.5),  # chipboard
    "test2": _Appearance((0.5, 0.9, 0.8), (0.23, 0.23, 0.23), 0.13, 0.1),  # carpet
    "test3": _Appearance((0.5, 0.1, 0.1), (0.65, 0.65, 0.65), 0.06, 4),  # concrete
}


class RobotTask(control.Task):
    """Moves the hand in x and y, and also in z if `axis_count` is 3. Subclasses define the goal."""

    def __init__(self, axis_count: int, rng: np.random.RandomState) -> None:
        self._axis_count, self._rng = axis_count, rng
        self._control_cost = 0.0  # the last action's squared norm

    @abc.abstractmethod
    def is_success(self, physics: Physics) -> bool: ...

    def action_spec(self, physics: Physics) -> specs.BoundedArray:
        return specs.BoundedArray((self._axis_count,), float, -np.ones(self._axis_count), np.ones(self._axis_count))

    def get_observation(self, physics: Physics) -> None:
        """Only pixels are observed."""

    def before_step(self, action: np.ndarray, physics: Physics) -> None:
        self._control_cost = float(action @ action)
        displacement, grasp_position = np.pad(action, (0, 3 - self._axis_count)), physics.data.ptr.site("grasp").xpos
        leaves_workspace = np.where(displacement < 0, grasp_position < _WORKSPACE[0], grasp_position > _WORKSPACE[1])
        _get_mocap_position(physics, "command")[:] = physics.data.ptr.body("link7").xpos + _ACTION_SCALE * np.where(
            leaves_workspace, 0, displacement
        )

    def _settle_hand(self, physics: Physics, height: float) -> None:
        x, y = np.add((1.2561, 0.3), self._rng.uniform((-0.05, -0.1), (0.1, 0.1)))
        _get_mocap_position(physics, "command")[:] = x, y, height + _WRIST_HEIGHT
        mujoco.mj_step(physics.model.ptr, physics.data.ptr, _SETTLING_STEPS)

    def _sample_position(self, x: float, y: float) -> np.ndarray:
        return np.add((x, y), self._rng.uniform((-0.1, -0.2), (0.1, 0.2)))


class Reach(RobotTask):
    def initialize_episode(self, physics: Physics) -> None:
        _get_mocap_position(physics, "target")[:] = *self._sample_position(1.605, 0.3), 0.58
        self._settle_hand(physics, 0.636)

    def get_reward(self, physics: Physics) -> float:
        return 1.0 if self.is_success(physics) else -3 * self._compute_distance(physics) - 0.5 * self._control_cost

    def is_success(self, physics: Physics) -> bool:
        return self._compute_distance(physics) < 0.05

    def _compute_distance(self, physics: Physics) -> float:
        data = physics.data.ptr
        return float(np.linalg.norm((data.body("target").xpos - data.site("grasp").xpos)[:2]))


class PegBox(RobotTask):
    def initialize_episode(self, physics: Physics) -> None:
        physics.data.ptr.joint("box").qpos[:2] = self._sample_position(1.605, 0.375)
        self._settle_hand(physics, 0.806 + (self._rng.uniform(-0.05, 0.05) if self._axis_count == 3 else 0))

    def get_reward(self, physics: Physics) -> float:
        planar_distance, spatial_distance = self._compute_distance(physics, 2), self._compute_distance(physics, 3)
        return (
            -self._control_cost - 4 * planar_distance + (10 - 20 * spatial_distance if planar_distance <= 0.05 else 0)
        )

    def is_success(self, physics: Physics) -> bool:
        return self._compute_distance(physics, self._axis_count) < 0.08

    def _compute_distance(self, physics: Physics, axis_count: int) -> float:
        data = physics.data.ptr
        return float(np.linalg.norm((data.body("box").xpos - data.body("peg").xpos)[:axis_count]))


class RobotEnv(ControlEnv):
    def _load_simulation(self, scene: Scene, rng: np.random.RandomState) -> control.Environment:
        return load_simulation(scene.task.task, scene.mode.name, rng)

    def _get_success(self) -> float:
        return float(self._simulation.task.is_success(self.physics))


def load_environments(requests: Sequence[LoadRequest], exit_stack: contextlib.ExitStack) -> list[RobotEnv]:
    return [exit_stack.enter_context(contextlib.closing(RobotEnv(each.scene, each.seed))) for each in requests]


def load_simulation(name: str, mode_name: str, rng: np.random.RandomState) -> control.Environment:
    """The task "reach", "pegbox" or "pegbox_xyz", in the mode "train" or "test1" to "test3"."""
    is_reach, appearance = name == "reach", _APPEARANCES[mode_name]
    spec = mujoco.MjSpec.from_string((resources.files("simgrl_jax.envs.backends") / "robot.xml").read_text())
    for unused_body in ("peg", "box") if is_reach else ("target",):
        spec.delete(spec.body(unused_body))
    spec.option.timestep = 0.002 if is_reach else 0.001
    spec.texture("sky").rgb1 = appearance.tint
    for material in ("floor", "pedestal"):
        spec.material(material).rgba[:3] *= appearance.tint
    model = spec.compile()
    texture = get_texels(model, "table")
    texture[:] = _make_table_texture(appearance, texture.shape[:2])

    task = Reach(2, rng) if is_reach else PegBox(3 if name == "pegbox_xyz" else 2, rng)
    # Half a step below the limit, so that rounding cannot add a step.
    time_limit = (EPISODE_STEPS - 0.5) * _PHYSICS_STEPS * model.opt.timestep
    return control.Environment(Physics.from_model(wrapper.MjModel(model)), task, time_limit, n_sub_steps=_PHYSICS_STEPS)


def _make_table_texture(appearance: _Appearance, shape: tuple[int, ...]) -> np.ndarray:
    """The table's texture, uint8 (*shape, 3)."""
    noise = cv2.GaussianBlur(np.random.RandomState(0).standard_normal(shape), (0, 0), appearance.blur_sigma)
    brightness = appearance.noise_std * (noise - noise.mean()) / noise.std()
    return (255 * (appearance.table_color + brightness[..., None])).clip(0, 255).round().astype(np.uint8)


def _get_mocap_position(physics: Physics, body: str) -> np.ndarray:
    """A writable view of a mocap body's position."""
    return physics.data.ptr.mocap_pos[physics.model.ptr.body(body).mocapid[0]]
