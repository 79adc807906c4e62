"""Sets up and times one algorithm in one implementation, at the paper's sizes.

Each runner has its own process, and imports only its own framework.
"""

import abc
import dataclasses
import functools
import math
import resource
import sys
import time
from typing import Any

import numpy as np

from benchmarks.timing import measure_seconds_per_call
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.config.user_config import Config
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.pool import EnvPool, Scene
from simgrl_jax.envs.rendering.renderer import find_renderer

REPLAY_CAPACITY = 20_000  # much larger than any cache, and small enough for all runners to share one device
OVERLAY_BANK_SIZE = 1024

# Trunk passes of a batch per update. A forward pass counts 1, a forward and backward pass 3, and a guided backward
# pass 1. The terms are the Bellman target, the critic's loss, and the actor's update divided by its interval. An
# algorithm without an entry is timed too, but has no time per pass.
TRUNK_PASSES = {
    **dict.fromkeys(("simgrl", "simgrl_f", "simgrl_s", "svea"), 2 + 6 + 1 / 2),
    **dict.fromkeys(("drq", "rad", "sac"), 2 + 3 + 1 / 2),
    "drqv2": 1 + 3 + 1,  # Without a target encoder, the actor and the target critic share one pass.
    "madi": 2 + 6 + 1 / 2,  # excluding its masker
    "sgqn": 2 + 7 + (1 + 1 + 3) / 2,
    "soda": 2 + 3 + (1 + 2 * (3 + 1)) / 2,
    "tlda": 2 + (145 + 6) + 1 / 2,
    "ear": 2 + 3 + (2 + 9) / 2,
    "cg2a": 2 + 12 + 1 / 2,
    "sada": 2 + 6 + 2 / 2,
}


@dataclasses.dataclass(frozen=True)
class RunnerConfig:
    """What one runner times. The field names are `--json` keys."""

    algorithm: str
    implementation: str
    precision: str
    device: str  # cpu, gpu or tpu
    batch_size: int
    task: str
    workers: int
    kernels: str  # of the jax implementation
    renderer: str

    def make_settings(self) -> Settings:
        """The `full` preset at one update per transition. `torch` has one environment and the benchmark's rendering."""
        overrides: dict[str, Any] = {"precision": self.precision, "batch_size": self.batch_size, "eval_modes": ()}
        overrides |= {"kernels": self.kernels, "renderer": self.renderer}
        if self.device == "cpu":
            overrides |= {"num_envs": 2}  # A vector step of 16 updates would take half a minute.
        if self.implementation == "torch":
            overrides |= {"num_envs": 1, "render_quality": "stock", "renderer": "hardware"}
        config = Config(
            task=self.task,
            algorithm=self.algorithm,
            replay_capacity=REPLAY_CAPACITY,
            overlay_bank=OVERLAY_BANK_SIZE,
            warmup_steps=2 * self.batch_size,
            updates_per_step=1,
            **overrides,
        )
        settings = resolve_settings(config, "full")
        # The first vector step after the warm-up then has one update per environment, like every later one.
        return dataclasses.replace(settings, warmup_updates=settings.num_envs)


class Runner(abc.ABC):
    device_name: str
    version: str
    action_size: int

    def __init__(self, config: RunnerConfig) -> None:
        self.config, self.settings = config, config.make_settings()
        self.renderer = find_renderer(self.settings.renderer)
        self.pool = EnvPool(self.renderer, min(config.workers, self.settings.num_envs))
        self.generator = np.random.default_rng(0)
        self.start_time = time.perf_counter()

    @abc.abstractmethod
    def run_update_pair(self) -> None:
        """Queues an even and an odd update."""

    @abc.abstractmethod
    def run_vector_step(self) -> None:
        """One agent step and one update for each environment."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Blocks until the device is idle."""

    @abc.abstractmethod
    def get_losses(self) -> dict[str, float]: ...

    @abc.abstractmethod
    def get_peak_device_bytes(self) -> int | None: ...

    def warm_up(self) -> dict[str, Any]:
        """Runs every function until it is compiled. Returns the time since construction, and the set-up's details."""
        pair_count = 1 if self.config.device == "cpu" else 4  # PyTorch captures its graphs only after some updates.
        for _ in range(pair_count):
            self.run_update_pair()
        self._run_update_cycle()
        self.synchronize()
        return {
            "warm_up_seconds": time.perf_counter() - self.start_time,
            "warm_up_updates": 2 * pair_count + math.lcm(self.settings.num_envs, 2),
            "device": self.device_name,
            "version": self.version,
            "renderer": f"{self.renderer.backend}, {self.renderer.name}",
            "render_quality": self.settings.render_quality,
            "num_envs": self.settings.num_envs,
        }

    def measure_times(self, seconds: float) -> dict[str, float]:
        env_count, measure = self.settings.num_envs, measure_seconds_per_call
        times = {
            "update_seconds": measure(self.run_update_pair, self.synchronize, seconds) / 2,
            "step_seconds": measure(self._run_update_cycle, self.synchronize, seconds) / math.lcm(env_count, 2),
            "environment_seconds": measure(self._step_environments, self.synchronize, seconds / 4) / env_count,
        }
        if not all(map(math.isfinite, (losses := self.get_losses()).values())):
            raise FloatingPointError(f"{self.config} has diverged, so its times are invalid: {losses}")
        return times

    def close(self) -> int:
        """Stops the workers. Returns the peak memory in bytes: the device's, or on a CPU the process's."""
        self.pool.close()
        resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return self.get_peak_device_bytes() or resident_bytes

    def _run_update_cycle(self) -> None:
        """Runs the fewest vector steps that contain equally many even and odd updates."""
        for _ in range(1 + self.settings.num_envs % 2):
            self.run_vector_step()

    def _sample_random_actions(self) -> np.ndarray:
        return self.generator.uniform(-1, 1, (self.settings.num_envs, self.action_size)).astype(np.float32)

    def _step_environments(self) -> None:
        self.pool.send(self._sample_random_actions())
        self.pool.receive()


class JaxRunner(Runner):
    """Times the `Trainer` that `train` uses."""

    def __init__(self, config: RunnerConfig) -> None:
        import jax

        from simgrl_jax.agents.builder import make_algorithm
        from simgrl_jax.distributed.devices import find_devices, make_mesh
        from simgrl_jax.training.overlay_bank import find_overlay_source
        from simgrl_jax.training.trainer import Trainer

        super().__init__(config)
        self.device = find_devices(config.device)[0]
        self.device_name, self.version = self.device.device_kind, f"jax {jax.__version__}"
        algorithm = make_algorithm(self.settings)
        self.trainer = Trainer(
            self.settings, algorithm, make_mesh([self.device]), self.pool, find_overlay_source(self.settings, algorithm)
        )
        self.action_size = self.trainer.compiled.info.action_size
        while self.trainer.counters.step < self.settings.warmup_steps:
            self.trainer.run_vector_step()
        if algorithm.preprocessor:
            self.trainer.fit_preprocessor()
        self.trainer.bank.get_images(0)

    def run_update_pair(self) -> None:
        self.trainer.run_updates(self.trainer.counters.updates + 2)
        self.trainer.counters.updates -= 2  # so that a vector step still has all its updates due

    def run_vector_step(self) -> None:
        self.trainer.run_vector_step()

    def synchronize(self) -> None:
        self.trainer.state.update_count.block_until_ready()
        self.trainer.replay.metadata.step_count.block_until_ready()

    def get_losses(self) -> dict[str, float]:
        return self.trainer.pop_metrics()

    def get_peak_device_bytes(self) -> int | None:
        return (self.device.memory_stats() or {}).get("peak_bytes_in_use")

    def measure_times(self, seconds: float) -> dict[str, float]:
        import jax

        size = 2048 if self.config.device == "cpu" else 8192
        matrix = jax.device_put(
            self.generator.random((size, size), np.float32).astype(self.settings.precision), self.device
        )

        def multiply_matrices() -> None:
            (matrix @ matrix).block_until_ready()

        multiply_matrices()
        product_seconds = measure_seconds_per_call(multiply_matrices, self.synchronize, seconds / 2)
        return super().measure_times(seconds) | {"matrix_flops_per_second": 2 * size**3 / product_seconds}


class TorchRunner(Runner):
    def __init__(self, config: RunnerConfig) -> None:
        import torch

        from benchmarks.baseline.trainer import Trainer

        super().__init__(config)
        settings, is_gpu = self.settings, config.device == "gpu"
        self.is_tuned = config.implementation == "torch_tuned"
        self.device_name = torch.cuda.get_device_name() if is_gpu else "cpu"
        self.version = f"torch {torch.__version__}"
        scene = Scene(
            resolve_task(config.task),
            resolve_mode("train"),
            settings.frame_size,
            settings.action_repeat,
            settings.render_quality,
        )
        self.action_size = self.pool.load(scene, range(settings.num_envs)).action_size
        self.trainer = Trainer(
            algorithm=config.algorithm,
            tuned=self.is_tuned,
            precision=config.precision,
            device="cuda" if is_gpu else "cpu",
            batch_size=config.batch_size,
            action_size=self.action_size,
            num_envs=settings.num_envs,
            capacity=REPLAY_CAPACITY,
            images=self.generator.integers(0, 256, (OVERLAY_BANK_SIZE, 120, 120, 3), np.uint8),
        )
        self.trainer.start_episodes(self.pool.reset())
        for _ in range(0, settings.warmup_steps, settings.num_envs):
            self.pool.send(actions := self._sample_random_actions())
            self.trainer.add_transitions(actions, self.pool.receive())

    def run_update_pair(self) -> None:
        self.trainer.update()
        self.trainer.update()

    def run_vector_step(self) -> None:
        actions = self.trainer.sample_actions()
        if self.is_tuned:  # The workers step concurrently with the updates.
            self.pool.send(actions)
        for _ in actions:
            self.trainer.update()
        if not self.is_tuned:
            self.pool.send(actions)
        self.trainer.add_transitions(actions, self.pool.receive())

    def synchronize(self) -> None:
        self.trainer.synchronize()

    def get_losses(self) -> dict[str, float]:
        return self.trainer.get_losses()

    def get_peak_device_bytes(self) -> int | None:
        return self.trainer.get_peak_device_bytes()


@functools.cache
def _get_runner(config: RunnerConfig) -> Runner:
    return JaxRunner(config) if config.implementation == "jax" else TorchRunner(config)


def call_runner_method(config: RunnerConfig, method: str, *arguments: Any) -> Any:
    """Calls `method` of this process's runner, which the first call constructs."""
    return getattr(_get_runner(config), method)(*arguments)
