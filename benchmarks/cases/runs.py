"""Starting, saving, restoring and evaluating a run, with the small and the paper's networks."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.cases import Cases
from benchmarks.timing import sample_seconds, time_once
from simgrl_jax import evaluate, load_policy
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.distributed.devices import find_devices, make_mesh
from simgrl_jax.distributed.hosts import SINGLE_HOST
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.runs.async_writer import AsyncWriter
from simgrl_jax.runs.checkpoints import Checkpoints
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.training.checkpointing import restore_checkpoint, save_checkpoint
from simgrl_jax.training.overlay_bank import find_overlay_source
from simgrl_jax.training.trainer import Trainer

COMMAND = [sys.executable, "-m", "experiments.run"]


def _time_startup(preset: str, run_dir: Path, cache_directory: Path) -> list[float]:
    """Seconds from starting the command to its first log row with an update, after a minimal warm-up."""
    flags = (
        "--task cartpole_swingup --num-envs 2 --warmup-steps 2 --warmup-updates 2 --steps 4 --log-every 2 --eval-modes"
    )
    command = [*COMMAND, "--preset", preset, "--run-dir", str(run_dir), *flags.split()]
    environment, start_time = os.environ | {"SIMGRL_CACHE_DIR": str(cache_directory)}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        seconds = [time.perf_counter() - start_time for line in process.stdout or () if "critic_loss" in line]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def _time_checkpoints(preset: str, frame_count: int, directory: Path) -> Cases:
    settings = resolve_settings(
        Config(task="cartpole_swingup", algorithm="simgrl_f", num_envs=2, replay_capacity=frame_count), preset
    )
    with EnvPool(find_renderer(settings.renderer), 1) as pool:
        algorithm = make_algorithm(settings)
        trainer = Trainer(
            settings, algorithm, make_mesh(find_devices()), pool, find_overlay_source(settings, algorithm)
        )
        trainer.run_vector_step()
        trainer.check_finite()  # A run compiles this for its first log row.
        # Simulates `frame_count` unsaved frames. Chunks are uncompressed, so their contents do not affect the time.
        trainer.counters.step = frame_count
        size = f"{preset}, {frame_count:,} frames"
        checkpoints = Checkpoints(RunDirectory(directory), SINGLE_HOST, writer := AsyncWriter())

        def write_frames() -> None:
            checkpoints.queue_frames(trainer.replay.frames, trainer.frame_count)
            writer.check_jobs(0)

        yield "checkpoint: write frames", size, time_once(write_frames)
        yield "checkpoint: blocking part of a save", size, time_once(lambda: save_checkpoint(trainer, checkpoints, 0))
        yield "checkpoint: background part of a save", size, time_once(lambda: writer.check_jobs(0))
        yield "checkpoint: verify and restore", size, time_once(lambda: restore_checkpoint(trainer, checkpoints, print))


def generate_cases(scratch_directory: Path) -> Cases:
    yield (
        "experiments.run --help",
        "",
        sample_seconds(lambda: subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)),
    )
    for preset, frame_count, episode_count in (("small", 5000, 2), ("full", 50_000, 16)):
        for cache in ("cold", "warm"):
            run_dir = scratch_directory / f"{preset}-{cache}"
            yield (
                f"start to first update, {cache} cache",
                preset,
                _time_startup(preset, run_dir, scratch_directory / f"{preset}-cache"),
            )
        yield from _time_checkpoints(preset, frame_count, scratch_directory / f"{preset}-checkpoints")
        policy = load_policy(run_dir)
        yield "load_policy", preset, sample_seconds(functools.partial(load_policy, run_dir))
        yield (
            "policy: one action",
            preset,
            sample_seconds(functools.partial(policy, np.zeros(policy.observation_shape, np.uint8))),
        )
        size = f"{preset}, {episode_count} episodes of 125 steps"
        yield "evaluate", size, time_once(functools.partial(evaluate, run_dir, ["video_procedural"], episode_count))
