"""The names of the modes, and the tasks to which each applies."""

from simgrl_jax.config.tasks import Task
from simgrl_jax.data import clips
from simgrl_jax.errors import Refusal

# How many DAVIS videos each intensity of the Distracting Control Suite samples from.
DAVIS_VIDEO_COUNTS = {0.025: 2, 0.05: 2, 0.1: 4, 0.15: 6, 0.2: 8, 0.3: 60, 0.4: 60, 0.5: 60}
INTENSITIES = {f"distracting_{intensity}": intensity for intensity in DAVIS_VIDEO_COUNTS}
KEYED_TEXTURES = {"video_easy": ("skybox",), "video_hard": ("skybox", "grid"), "video_procedural": ("skybox", "grid")}
GEOMETRIC_MODES = ("rotate_easy", "rotate_hard", "shift_easy", "shift_hard", "rotate_shift_easy", "rotate_shift_hard")
ROBOT_MODES = ("test1", "test2", "test3")
MODES = ("train", "color_easy", "color_hard", *KEYED_TEXTURES, *INTENSITIES, *GEOMETRIC_MODES, *ROBOT_MODES)
DEFAULT_MODES_TEXT = "train and the task's test mode: usually video_hard, or without its clips video_procedural"
# The bounds of the camera's shift and random walk are defined only for these domains.
_BENCHMARK_DOMAINS = ("ball_in_cup", "cartpole", "cheetah", "finger", "walker")
# Every scene of the suite and of Brax has both textures, but in these camera 0 sees almost none of the given one.
_INVISIBLE_TEXTURES = {
    "skybox": {"fish", "humanoid", "humanoid_CMU", "point_mass", "quadruped_escape", "quadruped_run", "reacher"}
    | {"brax/ant", "brax/reacher"},
    "grid": {"manipulator", "quadruped_escape", "stacker"},
}


def get_task_modes(task: Task) -> tuple[str, ...]:
    """The names of the modes that apply to a task, whether or not their data is present."""
    return tuple(name for name in MODES if not _find_incompatibility(name, task))


def check_mode_applies(name: str, task: Task) -> None:
    if reason := _find_incompatibility(name, task):
        raise Refusal(
            f"The mode {name} cannot apply to {task.name}: {reason}. Choose from: {', '.join(get_task_modes(task))}."
        )


def _find_incompatibility(name: str, task: Task) -> str | None:
    """Why a mode does not apply to a task, if it does not."""
    if name == "train":
        return None
    if task.is_user_defined:
        return "a Gymnasium environment renders its own scene"
    if name in ROBOT_MODES:
        return None if task.family == "robot" else "it is for the robot tasks"
    if task.family == "robot":
        return "the robot tasks have their own test modes"
    if (name in INTENSITIES or "shift" in name) and task.domain not in _BENCHMARK_DOMAINS:
        return f"its camera is defined only for {', '.join(_BENCHMARK_DOMAINS)}"
    textures = KEYED_TEXTURES.get(name)
    if textures and all({task.domain, task.name} & _INVISIBLE_TEXTURES[texture] for texture in textures):
        return f"the camera does not see the {' or the '.join(textures)} that the clip replaces"
    return None


def get_default_modes(task: Task, *, require_clips: bool = False) -> tuple[str, ...]:
    """`train` and the task's default test mode.

    That is `video_hard`, with `video_procedural` as the fallback if clips are missing and not `require_clips`. It is
    `color_hard` where no clip would be visible. A task that has neither gets all its modes.
    """
    names = get_task_modes(task)
    if "video_hard" in names:
        return "train", "video_hard" if require_clips or clips.has_benchmark_clips("video_hard") else "video_procedural"
    return ("train", "color_hard") if "color_hard" in names else names


def get_default_test_mode(task: Task) -> str:
    """The last of `get_default_modes`, which is `train` for a task with no test mode."""
    return get_default_modes(task)[-1]
