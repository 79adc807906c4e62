"""The backend of users' Gymnasium environments, constructed from a registered id or by a factory function."""

import base64
import contextlib
import copy
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import cv2
import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from simgrl_jax.config.tasks import Task, convert_environment_errors
from simgrl_jax.envs.backends.actions import ActionRange
from simgrl_jax.envs.backends.generators import EnvironmentGenerators, ProcessGenerators
from simgrl_jax.envs.interface import EnvInfo, Environment, LoadRequest, Snapshot, StepResult, derive_episode_seeds
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.user_code.script import import_module

DEFAULT_STEP_LIMIT = 10_000  # control steps, so that an evaluation always ends
_SUCCESS_KEYS = ("is_success", "success")
_COMPARED_RESET_COUNT = 4  # More than two, because an environment with few start states can repeat one by chance.


class GymnasiumEnv(Environment):
    """Resets each episode with a seed derived from its number, so that the episode can be replayed."""

    def __init__(self, request: LoadRequest, generators: ProcessGenerators) -> None:
        scene = request.scene
        self._scene, self._seed, self._task_name = scene, request.seed, scene.task.name
        self._copy_index, self._process_generators = request.copy_index, generators
        self._construct_env()
        self._flat_space: Any = spaces.flatten_space(self._env.action_space)
        self._action_range = ActionRange(self._flat_space.low, self._flat_space.high)
        # The attribute of the TimeLimit wrapper. Only a registered environment also has the limit in its `spec`.
        attribute = "_max_episode_steps"
        declared_limit = self._env.has_wrapper_attr(attribute) and self._env.get_wrapper_attr(attribute)
        self._step_limit = declared_limit or DEFAULT_STEP_LIMIT

        self._episode = self._control_steps = 0
        self._actions: list[list[float]] = []
        self._frame = np.zeros((scene.frame_size, scene.frame_size, 3), np.uint8)
        self._restore_failed = False
        self._has_hidden_state: bool | None = None

    def get_info(self) -> EnvInfo:
        return EnvInfo(self._action_range.size, math.ceil(self._step_limit / self._scene.action_repeat))

    def reset(self, episode: int | None = None) -> np.ndarray:
        if episode:
            self._skip_to_episode(episode)
        self._start_episode(episode or self._episode + 1)
        self._frame = self._render_frame()
        return self._frame

    def step(self, action: np.ndarray) -> StepResult:
        if self._restore_failed:
            return StepResult(self._frame, 0.0, False, True, 0)
        self._generators.activate()
        outcome = self._simulate_action(action)
        self._frame = self._render_frame()
        return StepResult(self._frame, *outcome)

    def render_mask(self) -> np.ndarray:
        if not self._env.has_wrapper_attr("object_mask"):
            raise Refusal(
                f"{self._task_name} provides no segmentation. Give the environment a method "
                "object_mask() that returns a boolean array of its frame's height and width."
            )
        self._generators.activate()
        object_mask = np.asarray(self._env.get_wrapper_attr("object_mask")(), bool)
        return self._resize_image(object_mask.astype(np.float32)) >= 0.5

    def snapshot(self) -> Snapshot:
        """The episode's number and actions, and the resulting frame."""
        frame = base64.b64encode(self._frame.tobytes()).decode()
        return {"episode": self._episode, "actions": list(self._actions), "frame": frame}

    def restore(self, snapshot: Snapshot) -> bool:
        """Replays the episode. The state counts as restored if the last frame equals the snapshot's."""
        self._start_episode(snapshot["episode"])
        self._frame = np.frombuffer(base64.b64decode(snapshot["frame"]), np.uint8).reshape(self._frame.shape)
        ended = any(any(self._simulate_action(np.array(action))[1:3]) for action in snapshot["actions"])
        self._restore_failed = ended or not np.array_equal(self._render_frame(), self._frame)
        return not self._restore_failed

    def close(self) -> None:
        self._env.close()

    def _construct_env(self) -> None:
        entropy = [*derive_episode_seeds(self._seed, 0), self._copy_index]
        self._generators = EnvironmentGenerators(self._process_generators, entropy)
        self._env = _make_env(self._scene.task)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._env.close)
            self._check_interface()
            # Many environments create their simulator, and its generators, in the first reset or render.
            self._env.reset(seed=0)
            self._render_frame()
            on_error.pop_all()
        self._generators.register_new_generators()
        self._reset_count = 0

    def _check_interface(self) -> None:
        if not _is_continuous(self._env.action_space):
            raise Refusal(
                f"{self._task_name} has the action space {self._env.action_space}, but needs a continuous one, not a "
                "discrete one: a Box of floats. Choose a continuous variant, or wrap the environment in one."
            )
        if self._env.render_mode != "rgb_array":
            raise Refusal(
                f'{self._task_name} has render_mode {self._env.render_mode!r}. Construct it with "rgb_array".'
            )

    def _start_episode(self, episode: int) -> Any:
        """Resets the wrapped environment with the seeds of `episode`, and returns its observation."""
        reset_seed, generator_seed = derive_episode_seeds(self._seed, episode, 2)
        self._generators.seed(generator_seed)
        observation, _ = self._env.reset(seed=reset_seed // 2)  # Some simulators take a signed 32-bit seed.
        self._episode, self._control_steps, self._actions, self._restore_failed = episode, 0, [], False
        self._reset_count += 1
        return observation

    def _skip_to_episode(self, episode: int) -> None:
        """Performs the resets that precede `episode`, if its seed does not determine its initial state.

        That is the case with a generator that cannot be reseeded, such as a JAX key or a native simulator's.
        """
        if self._reset_count == episode - 1:
            return
        if self._has_hidden_state is None:
            initial_states = (
                copy.deepcopy((self._start_episode(episode), self._render_frame()))
                for _ in range(_COMPARED_RESET_COUNT)
            )
            first = next(initial_states)
            self._has_hidden_state = not all(data_equivalence(first, state, exact=True) for state in initial_states)
        if self._has_hidden_state:
            if self._reset_count >= episode:
                self._env.close()
                self._construct_env()
            while self._reset_count < episode - 1:
                self._start_episode(self._reset_count + 1)

    def _simulate_action(self, action: np.ndarray) -> tuple[float, bool, bool, int, float]:
        self._actions.append(action.tolist())
        control = self._action_range(action).clip(self._flat_space.low, self._flat_space.high)  # rounding error
        step_count, total_reward, success, terminated, truncated = 0, 0.0, math.nan, False, False
        while step_count < self._scene.action_repeat and not (terminated or truncated):
            # The environment may modify or keep its action, and `unflatten` may return views.
            structured_action = spaces.unflatten(self._env.action_space, control.copy())
            _, reward, terminated, truncated, info = self._env.step(structured_action)
            step_count += 1
            total_reward += np.asarray(reward, float).item()
            for key in info.keys() & _SUCCESS_KEYS:
                success = np.fmax(success, bool(info[key]))
            truncated = not terminated and (truncated or self._control_steps + step_count >= self._step_limit)
        self._control_steps += step_count
        if not math.isfinite(total_reward):
            raise Stop(f"{self._task_name} returned a reward that is NaN or infinite.")
        return total_reward, bool(terminated), bool(truncated), step_count, success

    def _render_frame(self) -> np.ndarray:
        try:
            rendered = self._env.render()
        except (gymnasium.error.DependencyNotInstalled, NotImplementedError) as error:
            raise Refusal(f"{self._task_name} cannot render: {str(error) or 'it has no render method'}") from None
        frame = np.asarray(rendered)
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            description = "None" if rendered is None else f"{frame.dtype} of shape {frame.shape}"
            raise Refusal(
                f"{self._task_name} renders {description}, but a frame must be uint8 RGB of shape (height, width, 3)."
            )
        return self._resize_image(frame)

    def _resize_image(self, image: np.ndarray) -> np.ndarray:
        """Resizes `image` to the frame size by area averaging, so that thin objects stay visible."""
        # One axis at a time, because OpenCV averages only if neither axis is upscaled.
        size = self._scene.frame_size
        resized_rows = cv2.resize(image, (image.shape[1], size), interpolation=cv2.INTER_AREA)
        return cv2.resize(resized_rows, (size, size), interpolation=cv2.INTER_AREA)


def load_environments(requests: Sequence[LoadRequest], exit_stack: contextlib.ExitStack) -> list[GymnasiumEnv]:
    """Restores the user's script in this process, and constructs an environment for each of `requests`."""
    script = requests[0].script
    script.restore()
    try:
        return _construct_environments(requests, exit_stack)
    except Exception as error:
        is_interface_error = isinstance(error, Refusal) and not error.__cause__
        if is_interface_error or not script.import_names:
            raise
        # The environment may depend on a module-level call such as `pygame.init()`, which no copy includes.
        try:
            script.import_originals()
            return _construct_environments(requests, exit_stack)
        except (Exception, SystemExit):
            raise error from error.__cause__


def _construct_environments(requests: Sequence[LoadRequest], exit_stack: contextlib.ExitStack) -> list[GymnasiumEnv]:
    """If one fails, closes the earlier ones and leaves `exit_stack` unchanged, so that the caller can retry."""
    with contextlib.ExitStack() as stack:
        _import_task_module(requests[0].scene.task)  # first, so that its module-level generators are found
        generators = stack.enter_context(contextlib.closing(ProcessGenerators()))
        envs = [stack.enter_context(contextlib.closing(GymnasiumEnv(request, generators))) for request in requests]
        exit_stack.push(stack.pop_all())
    return envs


def _import_task_module(task: Task) -> ModuleType | None:
    with convert_environment_errors(task):
        return import_module(task.module_name) if task.module_name else None


def _make_env(task: Task) -> gymnasium.Env:
    module, name = _import_task_module(task), task.task.rpartition(":")[2]
    with convert_environment_errors(task):
        if task.family == "gymnasium":
            # The checker would only warn, into a worker's log, or fail with a bare assertion.
            return gymnasium.make(name, render_mode="rgb_array", disable_env_checker=True)
        env = getattr(module, name)()
    if not isinstance(env, gymnasium.Env):
        raise Refusal(f"{task.name} must return a gymnasium.Env, not {type(env).__name__}.")
    return env


def _is_continuous(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_continuous, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
