"""Times an agent step in each mode and task family, and the part of it that is physics."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.cases import Cases
from benchmarks.timing import sample_seconds
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.distributed.resources import count_cores
from simgrl_jax.envs.modes import Mode, resolve_mode
from simgrl_jax.envs.pool import EnvPool, Scene
from simgrl_jax.envs.rendering import procedural_backgrounds
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal

# One of each kind: the others differ only in their parameters.
SUITE_MODES = ("train", "color_hard", "video_easy", "video_hard", "video_procedural", "rotate_shift_hard")
OTHER_TASKS = {
    "robot_pegbox": ("train", "test1"),
    "brax/hopper": ("train", "video_procedural"),
    "gymnasium/Pendulum-v1": ("train",),
}


def _time_steps(pool: EnvPool, scene: Scene, environment_count: int) -> list[float]:
    """Seconds for each agent step."""
    actions = np.random.default_rng(0).uniform(
        -1, 1, (environment_count, pool.load(scene, range(environment_count)).action_size)
    )
    pool.reset()

    def run_step() -> None:
        pool.send(actions)
        pool.receive()

    return [seconds / environment_count for seconds in sample_seconds(run_step, 0.25)]


def _time_physics(pool: EnvPool) -> list[float]:
    """Seconds for each agent step of the pool's one environment, replayed without rendering."""
    (snapshot,) = pool.snapshot()
    snapshot["actions"] = snapshot["actions"][:1] * 200
    return [seconds / 200 for seconds in sample_seconds(lambda: pool.restore([snapshot]))]


def _make_distracting_mode(directory: Path) -> Mode:
    """A distracting mode with generated frames of DAVIS's size and format, so that it needs no data set."""
    directory.mkdir()
    for index, frame in enumerate(itertools.islice(procedural_backgrounds.stream_frames(0, 854), 20)):
        Image.fromarray(frame[-480:]).save(directory / f"{index:05}.jpg", quality=90)
    return Mode("distracting_0.1", "distracting_0.1", (directory,))


def _time_modes(pool: EnvPool, task_name: str, mode_names: tuple[str, ...], size: int, label: str) -> Cases:
    task = resolve_task(task_name)
    for name in mode_names:
        try:
            seconds = _time_steps(pool, Scene(task, resolve_mode(name), size, task.action_repeat, "fast"), 1)
        except Refusal as error:  # The mode's clips or the task's extra are not installed.
            print(f"Not timed: {name} of {task_name}. {error}")
            continue
        yield f"environment: step in {name}", label, seconds


def generate_cases(scratch_directory: Path) -> Cases:
    distracting = _make_distracting_mode(scratch_directory / "video")
    renderers = {renderer.name: renderer for renderer in (find_renderer("software"), find_renderer("hardware"))}
    for renderer in renderers.values():
        kind = "software" if renderer.is_software else "hardware"
        with EnvPool(renderer, min(16, count_cores())) as pool:
            for task, size in ((resolve_task("finger_spin"), 84), (resolve_task("walker_walk"), 168)):
                label = f"{task.name}, {size} px, {kind}"
                yield from _time_modes(pool, task.name, SUITE_MODES, size, label)
                training_scene = Scene(task, resolve_mode("train"), size, task.action_repeat, "fast")
                distracting_scene = dataclasses.replace(training_scene, mode=distracting)
                yield f"environment: step in {distracting.name}", label, _time_steps(pool, distracting_scene, 1)
                for scene in (distracting_scene, training_scene):
                    seconds = _time_steps(pool, dataclasses.replace(scene, quality="stock"), 1)
                    yield f"environment: step in {scene.mode.name}, stock", label, seconds
                yield "environment: of which physics", label, _time_physics(pool)
                yield "environment: step in train, 16 in parallel", label, _time_steps(pool, training_scene, 16)
            for name, modes in OTHER_TASKS.items():
                yield from _time_modes(pool, name, modes, 84, f"{name}, {kind}")
