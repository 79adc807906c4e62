"""The names of tasks, and the settings that depend on the task."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from simgrl_jax.errors import Refusal, parse_choice

Family = Literal["suite", "robot", "brax", "gymnasium", "factory"]

# Listed here, because importing dm_control to query it takes seconds and loads OpenGL.
_SUITE_TASKS = {
    "acrobot": ("swingup", "swingup_sparse"),
    "ball_in_cup": ("catch",),
    "cartpole": ("balance", "balance_sparse", "swingup", "swingup_sparse", "two_poles", "three_poles"),
    "cheetah": ("run",),
    "dog": ("stand", "walk", "trot", "run", "fetch"),
    "finger": ("spin", "turn_easy", "turn_hard"),
    "fish": ("upright", "swim"),
    "hopper": ("stand", "hop"),
    "humanoid": ("stand", "walk", "run", "run_pure_state"),
    "humanoid_CMU": ("stand", "walk", "run"),
    "lqr": ("lqr_2_1", "lqr_6_2"),
    "manipulator": ("bring_ball", "bring_peg", "insert_ball", "insert_peg"),
    "pendulum": ("swingup",),
    "point_mass": ("easy", "hard"),
    "quadruped": ("walk", "run", "escape", "fetch"),
    "reacher": ("easy", "hard"),
    "stacker": ("stack_2", "stack_4"),
    "swimmer": ("swimmer6", "swimmer15"),
    "walker": ("stand", "walk", "run"),
}
_ACTION_REPEATS = {"cartpole": 8, "finger": 2}
_ROBOT_TASKS = ("reach", "pegbox", "pegbox_xyz")
# Action repeats that make an agent step last 0.02 to 0.05 s. Brax's swimmer does not run on MJX.
_BRAX_ACTION_REPEATS = {
    "ant": 1,
    "halfcheetah": 1,
    "hopper": 4,
    "humanoid": 2,
    "humanoidstandup": 2,
    "inverted_double_pendulum": 1,
    "inverted_pendulum": 1,
    "pusher": 1,
    "reacher": 1,
    "walker2d": 4,
}
_ALIASES = {"cup_catch": "ball_in_cup_catch", "brax/half_cheetah": "brax/halfcheetah"}

BENCHMARK_TASKS = ("walker_walk", "walker_stand", "ball_in_cup_catch", "finger_spin", "cartpole_swingup", "cheetah_run")


@dataclasses.dataclass(frozen=True)
class Task:
    """A task and its default settings.

    Attributes:
        name: The canonical name, such as "ball_in_cup_catch" or "gymnasium/Pendulum-v1".
        family: Selects its simulator backend. "suite" is the DeepMind Control Suite.
        domain: In the suite, dm_control's name of the domain. Elsewhere, the family.
        task: The name within the domain.
        action_repeat: Control steps for each agent step.
        is_benchmark: Whether DMControl-GB has the task. The settings of the others are untuned.
    """

    name: str
    family: Family
    domain: str
    task: str
    action_repeat: int = 1
    is_benchmark: bool = False

    @property
    def is_user_defined(self) -> bool:
        """Whether the environment is a Gymnasium one, whose code comes from the user."""
        return self.family in ("gymnasium", "factory")

    @property
    def module_name(self) -> str:
        """The module that "factory/module:function" or "gymnasium/module:Id" imports. Empty for other tasks."""
        return self.task.rpartition(":")[0]


def _make_suite_task(domain: str, task: str) -> Task:
    name = f"{domain}_{task}".lower()
    repeat = _ACTION_REPEATS.get(domain, 4)
    return Task(name, "suite", domain, task, repeat, name in BENCHMARK_TASKS)


TASKS = {
    task.name: task
    for task in (
        *(_make_suite_task(domain, name) for domain, names in _SUITE_TASKS.items() for name in names),
        *(Task(f"robot_{name}", "robot", "robot", name) for name in _ROBOT_TASKS),
        *(Task(f"brax/{name}", "brax", "brax", name, repeat) for name, repeat in _BRAX_ACTION_REPEATS.items()),
    )
}


def resolve_task(name: str | Callable[[], Any]) -> Task:
    """The task called `name`, in any case and with '-' or '_'. Raises `Refusal`, with close matches, for other names.

    What follows "gymnasium/" or "factory/" is kept as typed, and is looked up only when the environment is constructed.
    A function that returns a Gymnasium environment is equivalent to "factory/<its module>:<its name>".
    """
    if callable(name):
        name = f"factory/{get_function_path(name, 'factory')}"
    prefix, _, identifier = name.strip().partition("/")
    if prefix.lower() == "gymnasium":
        if not identifier:
            raise Refusal(f"The task {name!r} has no environment id. Example: gymnasium/Pendulum-v1.")
        return Task(f"gymnasium/{identifier}", "gymnasium", "gymnasium", identifier)
    if prefix.lower() == "factory":
        if not all(identifier.partition(":")):
            raise Refusal(f"The task {name!r} has no module or no function. Example: factory/my_module:make.")
        return Task(f"factory/{identifier}", "factory", "factory", identifier)
    normalized_name = parse_choice("task", name, [*TASKS, *_ALIASES])
    return TASKS[_ALIASES.get(normalized_name, normalized_name)]


@contextlib.contextmanager
def convert_environment_errors(task: Task) -> Iterator[None]:
    """Raises an error of the user's code as a `Refusal` that names `task`."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        is_missing_module = isinstance(error, ModuleNotFoundError)
        hint = " Install it, run from its directory, or add that to PYTHONPATH." if is_missing_module else ""
        raise Refusal(f"Cannot create {task.name}. {type(error).__name__}: {str(error).rstrip('.')}.{hint}") from error


def get_function_path(function: Callable[..., Any], kind: str) -> str:
    """The "module:name" under which a later command can import `function`, which an error calls a `kind`."""
    name = getattr(function, "__name__", "")
    module = sys.modules.get(function.__module__)
    if getattr(module, name, None) is not function or not (module_name := get_import_name(module)):
        raise Refusal(
            f"Other processes cannot import the {kind} {function!r}. Define it with def, at the top level of a .py "
            "file: not as a lambda or a partial, inside a function, or in a notebook."
        )
    return f"{module_name}:{name}"


def get_import_name(module: ModuleType | None) -> str | None:
    """The name under which another process can import `module`. None for a notebook or `python -c`."""
    if spec := getattr(module, "__spec__", None):
        return spec.name
    file = getattr(module, "__file__", None) or ""
    return Path(file).stem if file.endswith(".py") else None  # A script has no spec, and its directory is on the path.
