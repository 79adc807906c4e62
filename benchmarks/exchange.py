"""python -m benchmarks.exchange"""

from __future__ import annotations

import dataclasses
import math
import os
import re
from typing import TYPE_CHECKING

from simgrl_jax import commands
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.file_io import Row

if TYPE_CHECKING:
    from simgrl_jax.config.settings import Settings

_COLLECTIVE = re.compile(r"= (.+?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")


@dataclasses.dataclass(frozen=True)
class Flags:
    """Counts the bytes that an update's collectives transfer, from the HLO that XLA compiles for virtual CPUs."""

    algorithms: tuple[str, ...] = ("simgrl",)
    """Any algorithms of experiments.run."""
    presets: tuple[str, ...] = ("small", "full")
    """The presets that determine the networks' sizes."""
    devices: int = 4
    """The number of virtual devices."""
    json: bool = False
    """Print only the rows on standard output, as JSON."""


def count_exchanged_bytes(settings: Settings, action_size: int = 2) -> float:
    """The size of all collectives' results on one device, as a mean over an even and an odd update."""
    import jax
    import numpy as np

    from simgrl_jax.agents.builder import make_algorithm
    from simgrl_jax.distributed.devices import find_devices, make_mesh
    from simgrl_jax.envs.interface import EnvInfo
    from simgrl_jax.training.compiled_functions import CompiledFunctions
    from simgrl_jax.training.overlay_bank import get_overlay_image_size

    algorithm, mesh = make_algorithm(settings), make_mesh(find_devices("cpu"), settings.devices)
    compiled = CompiledFunctions(settings, algorithm, EnvInfo(action_size, 500), mesh)
    size, image_size = compiled.rendered_size, get_overlay_image_size(settings, algorithm)
    state = compiled.initialize_state(0)
    replay = compiled.create_replay(
        np.zeros((settings.num_envs, size, size, 3), np.uint8), state.preprocessor, state.seed
    )
    images = jax.ShapeDtypeStruct((settings.overlay_bank, image_size, image_size, 3), np.uint8) if image_size else None
    actor_flags = tuple(index % algorithm.learner.actor_interval == 0 for index in range(2))
    hlo_text = compiled.run_updates.lower(state, replay, images, actor_flags).compile().as_text()
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", " ".join(_COLLECTIVE.findall(hlo_text)))
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays) / 2


def run_benchmark(flags: Flags) -> list[Row]:
    os.environ["JAX_NUM_CPU_DEVICES"] = str(flags.devices)
    # XLA's convolutions, because the CPU kernels run in loops, whose collectives appear only once in the HLO.
    overrides = {"task": "finger_spin", "devices": flags.devices, "kernels": "xla", "precision": "float32"}
    rows: list[Row] = []
    for preset in flags.presets:
        for algorithm in flags.algorithms:
            settings = resolve_settings(
                Config(algorithm=algorithm, preset=preset, replay_capacity=1000, **overrides), preset
            )
            rows.append({"algorithm": algorithm, "preset": preset, "bytes_per_update": count_exchanged_bytes(settings)})
            print(f"{algorithm:<10}{preset:<7}{rows[-1]['bytes_per_update'] / 1e6:8.2f} MB per update", flush=True)
    return rows


if __name__ == "__main__":
    commands.run_command(Flags, run_benchmark, "benchmarks.exchange")
