"""Checks the constraints between settings."""

import math

from simgrl_jax.config.modes import check_mode_applies
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.errors import Refusal


def check_constraints(settings: Settings) -> None:
    """Raises `Refusal` if two settings are inconsistent."""
    for mode in settings.eval_modes:
        check_mode_applies(mode, resolve_task(settings.task))
    if settings.replay_capacity < (min_capacity := settings.frames * settings.num_envs):
        raise Refusal(
            f"replay_capacity {settings.replay_capacity} is shorter than a stack of {settings.frames} frames for each "
            f"of {settings.num_envs} environments. Give at least {min_capacity}."
        )
    if settings.components.trunk == "feature" and settings.frame_layers >= settings.layers:
        raise Refusal(
            f"frame_layers {settings.frame_layers} leaves none of {settings.layers} layers to join the frames."
        )
    border = 2 + 2 * (settings.layers - 2) * settings.second_stride if settings.layers > 1 else 0
    if settings.frame_size < (min_size := settings.first_kernel + border * settings.first_stride):
        raise Refusal(
            f"frame_size {settings.frame_size} is too small for {settings.layers} layers, which need {min_size}."
        )
    if settings.components.actor_loss != "plain" and not settings.components.strong_augmentation:
        raise Refusal(
            f"actor_loss {settings.actor_loss} needs a strong view, and {settings.algorithm} has none. "
            "Add --strong-augmentation."
        )
    if settings.overlay_alpha_spread > min(settings.overlay_alpha, round(1 - settings.overlay_alpha, 12)):
        raise Refusal(
            f"overlay_alpha {settings.overlay_alpha} +- overlay_alpha_spread {settings.overlay_alpha_spread} "
            "must stay within 0 to 1."
        )
    devices = "1 device" if settings.devices == 1 else f"{settings.devices} devices"
    _check_divisible(settings, "auxiliary_batch_size", settings.devices, devices)
    if (multiple := settings.spec.batch_multiple) > 1:
        devices += f" and into {settings.algorithm}'s groups of {multiple}"
    _check_divisible(settings, "batch_size", math.lcm(settings.devices, multiple), devices)


def _check_divisible(settings: Settings, name: str, divisor: int, description: str) -> None:
    size = getattr(settings, name)
    if remainder := size % divisor:
        nearest = filter(None, (size - remainder, size - remainder + divisor))
        raise Refusal(f"{name} {size} does not split over {description}. Use {' or '.join(map(str, nearest))}.")
