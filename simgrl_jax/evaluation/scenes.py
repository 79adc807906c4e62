"""The scenes of a run's training and evaluation."""

import dataclasses

from simgrl_jax.config.settings import Settings
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.envs.interface import Scene
from simgrl_jax.envs.modes import Mode, resolve_mode


def make_scene(settings: Settings, mode: Mode, rendered_size: int) -> Scene:
    """The scene of an evaluation, which always has the benchmark's geometry."""
    quality = "fast" if settings.render_quality == "coarse" else settings.render_quality
    return Scene(resolve_task(settings.task), mode, rendered_size, settings.action_repeat, quality)


def make_training_scene(settings: Settings, rendered_size: int) -> Scene:
    scene = make_scene(settings, resolve_mode("train"), rendered_size)
    return dataclasses.replace(scene, quality=settings.render_quality)
