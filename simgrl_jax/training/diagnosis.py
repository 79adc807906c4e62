"""Checks this machine's devices, renderer and data, and renders an image of each mode's observations."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from simgrl_jax import augment
from simgrl_jax.config.modes import INTENSITIES, get_task_modes
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.config.user_config import Config
from simgrl_jax.data.directories import get_cache_directory, get_data_directory
from simgrl_jax.data.photographs import locate_photographs
from simgrl_jax.distributed.devices import describe_devices, find_devices
from simgrl_jax.distributed.resources import count_cores, get_free_device_bytes
from simgrl_jax.envs.modes import Mode, resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import Renderer, find_renderer
from simgrl_jax.errors import Refusal
from simgrl_jax.evaluation.scenes import make_scene
from simgrl_jax.file_io import write_atomically
from simgrl_jax.runs.directory import get_versions
from simgrl_jax.training.randomness import Stream, make_stream_key

_UPSCALE_FACTOR = 2
_CAPTION_HEIGHT = 16
_COLUMN_COUNT = 7


def diagnose_machine(task: str, image_path: Path) -> dict[str, Any]:
    """Checks a run's requirements. `problems` has the errors that would prevent the default run from starting."""
    settings = resolve_settings(Config(task=task), "full")
    problems: dict[str, str] = {}
    missing: dict[str, str] = {}

    def run_check[T](name: str, function: Callable[..., T], argument: str, errors: dict[str, str]) -> T | None:
        try:
            return function(argument)
        except Refusal as error:
            errors[name] = str(error)
            return None

    devices = run_check("devices", find_devices, settings.device, problems)
    renderer = run_check("renderer", find_renderer, settings.renderer, problems)
    modes = []
    for name in get_task_modes(resolve_task(task)):
        errors = problems if name in settings.eval_modes else missing
        if mode := run_check(_get_data_set_name(name), resolve_mode, name, errors):
            modes.append(mode)
    places365_directory = run_check("places365", locate_photographs, "places365", missing)
    if devices and renderer:
        run_check("task", lambda _: _render_modes(settings, renderer, modes, image_path), task, problems)
    return {
        "versions": get_versions(),
        "devices": devices and describe_devices(devices),
        "free_bytes": devices and get_free_device_bytes(devices[0]),
        "cores": count_cores(),
        "renderer": renderer and f"{renderer.backend}, {renderer.name}, on {renderer.device}",
        "data_dir": str(get_data_directory()),
        "cache_dir": str(get_cache_directory()),
        "present": {_get_data_set_name(mode.name): mode.clip_count for mode in modes if mode.digest}
        | ({"places365": str(places365_directory)} if places365_directory else {}),
        "missing": missing,
        "picture": str(image_path) if devices and renderer and "task" not in problems else None,
        "problems": problems,
    }


def _get_data_set_name(mode_name: str) -> str:
    return "davis" if mode_name in INTENSITIES else mode_name


def _render_modes(settings: Settings, renderer: Renderer, modes: list[Mode], path: Path) -> None:
    """Writes a grid of each mode's first frame. Its last row is a frame stack with SimGRL's shifted overlay."""
    with EnvPool(renderer, 1) as pool:
        first_frames = {}
        for mode in modes:
            pool.load(make_scene(settings, mode, settings.frame_size), [settings.seed])
            first_frames[mode.label] = pool.reset()[0]
    size, shift = settings.frame_size, settings.overlay_shift
    key = make_stream_key(settings.seed, Stream.OVERLAYS)
    overlay = augment.procedural_images(key, 1, size + 2 * settings.frames * shift)[0]
    clean_stack = np.stack([first_frames["train"]] * settings.frames)
    stack = augment.shifted_overlay(clean_stack, overlay, np.array([shift, shift]))
    overlay_row = [(f"overlay, frame {index}", frame) for index, frame in enumerate(np.asarray(stack))]

    panel_size, rows = _UPSCALE_FACTOR * size, [*itertools.batched(first_frames.items(), _COLUMN_COUNT), overlay_row]
    column_width, row_height = panel_size + 4, panel_size + _CAPTION_HEIGHT
    grid = Image.new("RGB", (max(map(len, rows)) * column_width, len(rows) * row_height), "white")
    for row_index, panels in enumerate(rows):
        for column_index, (caption, frame) in enumerate(panels):
            left, top = column_index * column_width + 2, row_index * row_height
            ImageDraw.Draw(grid).text((left, top + 2), caption, "black")
            panel = Image.fromarray(frame).resize((panel_size, panel_size), Image.Resampling.NEAREST)
            grid.paste(panel, (left, top + _CAPTION_HEIGHT))
    with write_atomically(path) as temporary_path:
        grid.save(temporary_path)
