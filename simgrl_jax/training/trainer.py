"""The vector step: select actions, let the workers step while the device updates, and store the transitions."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from simgrl_jax.agents.metrics import merge_metrics
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.agents.policy_model import get_rendered_size
from simgrl_jax.config.settings import Settings
from simgrl_jax.distributed.hosts import SINGLE_HOST, Hosts
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.evaluation.scenes import make_training_scene
from simgrl_jax.file_io import Row
from simgrl_jax.pytrees import flatten_with_paths
from simgrl_jax.replay.buffer import ReplayBufferState, TransitionBatch
from simgrl_jax.training.compiled_functions import CompiledFunctions, TrainingState
from simgrl_jax.training.distributed_pool import DistributedPool
from simgrl_jax.training.overlay_bank import OverlayBank, OverlaySource
from simgrl_jax.training.randomness import Stream, get_training_seeds, make_stream_key, sample_warmup_actions
from simgrl_jax.training.resource_estimates import check_device_memory, estimate_resources


@dataclasses.dataclass
class Counters:
    """The host's part of a run's state."""

    running_returns: list[float]  # of each environment's current episode
    unlogged_returns: list[float] = dataclasses.field(default_factory=list)  # of episodes since the last log row
    unlogged_metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # of the preprocessor's fit
    step: int = 0
    simulator_steps: int = 0
    episodes: int = 0
    updates: int = 0


def count_due_updates(settings: Settings, step: int) -> int:
    """The number of updates that are due after `step` transitions."""
    if step < settings.warmup_steps:
        return 0
    due = settings.warmup_updates + math.floor(round((step - settings.warmup_steps) * settings.updates_per_step, 6))
    return due - due % count_updates_per_call(settings)


def count_updates_per_call(settings: Settings) -> int:
    """Two updates are compiled together if a vector step has at least two."""
    return 2 if settings.num_envs * settings.updates_per_step >= 2 else 1


class Trainer:
    """Holds a run's state. It is consistent between vector steps, and only then may be read, saved or replaced."""

    def __init__(
        self,
        settings: Settings,
        algorithm: Algorithm,
        mesh: Mesh,
        pool: EnvPool,
        source: OverlaySource,
        hosts: Hosts = SINGLE_HOST,
    ) -> None:
        self.settings, self.algorithm, self._hosts = settings, algorithm, hosts
        self.pool = DistributedPool(pool, hosts, settings.num_envs)
        scene = make_training_scene(settings, get_rendered_size(settings, algorithm))
        info = self.pool.load(scene, get_training_seeds(settings.seed, settings.num_envs))
        self.compiled = CompiledFunctions(settings, algorithm, info, mesh)
        self._first_frames = self.pool.reset()
        self.resources = estimate_resources(
            settings, algorithm, action_size=info.action_size, episode_steps=info.episode_steps
        )
        hosts.run_on_all_hosts(lambda: check_device_memory(self.resources, settings.replay_capacity, mesh))
        self.bank = OverlayBank(source, settings, self.compiled.replicated, hosts)
        self.state: TrainingState = self.compiled.initialize_state(settings.seed)
        self.replay: ReplayBufferState = self._create_replay()
        self.counters = Counters([0.0] * settings.num_envs)
        # Until the preprocessor is fitted, transitions stay on the host. None afterwards, and without a preprocessor.
        self.raw_transitions: list[TransitionBatch] | None = [] if algorithm.preprocessor else None

    @property
    def frame_count(self) -> int:
        """The replay buffer's count, without waiting for the device: a frame for each step and each reset."""
        return self.counters.step + self.counters.episodes + self.settings.num_envs

    @property
    def can_save(self) -> bool:
        """False until the preprocessor is fitted. A resume repeats the warm-up, which depends only on the seed."""
        return self.raw_transitions is None

    def run_vector_step(self) -> None:
        """One agent step in each environment, and the updates that are due on the earlier transitions."""
        settings, counters = self.settings, self.counters
        due = count_due_updates(settings, counters.step)
        if counters.step < settings.warmup_steps:
            shape = settings.num_envs, self.compiled.info.action_size
            actions = sample_warmup_actions(settings, settings.seed, counters.step // settings.num_envs, shape)
        else:
            actions = self.compiled.select_actions(self.state, self.replay)
        # The first updates are queued before the actions are awaited, so the device never waits for the host.
        self.run_updates(min(due, counters.updates + count_updates_per_call(settings)))
        actions = np.array(actions)
        if not np.isfinite(actions).all():
            self.check_finite()
            raise Stop("An action is NaN or infinite.")
        self.pool.send(actions)
        self.run_updates(due)

        result = self.pool.receive()
        columns = actions, result.frame, result.reward, result.terminated, result.truncated, result.first_frame
        # Copied, because on a CPU the queued insertion would read the caller's memory later.
        self._store_transitions(TransitionBatch(*map(np.array, columns)))

        returns, ended = np.add(counters.running_returns, result.reward), result.terminated | result.truncated
        counters.unlogged_returns += returns[ended].tolist()
        counters.running_returns = np.where(ended, 0, returns).tolist()
        counters.episodes += int(ended.sum())
        counters.simulator_steps += int(result.simulator_steps.sum())
        counters.step += settings.num_envs

    def run_updates(self, total_count: int) -> None:
        """Queues updates until the run has made `total_count`, without waiting for them."""
        interval = self.algorithm.learner.actor_interval
        while (start := self.counters.updates) < total_count:
            flags = tuple(
                index % interval == 0 for index in range(start, start + count_updates_per_call(self.settings))
            )
            self.state = self.compiled.run_updates(self.state, self.replay, self.bank.get_images(start), flags)
            self.counters.updates += len(flags)

    def fit_preprocessor(self) -> None:
        """Fits the preprocessor to the warm-up's frames, and inserts their preprocessed transitions."""
        preprocessor, transitions = self.algorithm.preprocessor, self.raw_transitions
        assert preprocessor and transitions is not None
        frames = np.concatenate([self._first_frames, *(np.asarray(each.frame) for each in transitions)])
        initial = jax.device_get(self.state.preprocessor)

        def fit_on_primary_host() -> Any:
            if not self._hosts.is_primary:
                return None
            key = make_stream_key(self.settings.seed, Stream.PREPROCESSOR_FIT)
            with self.compiled.networks.set_matmul_precision():
                params, metrics = preprocessor.fit(key, initial, frames)
            if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, initial):
                raise Refusal("preprocessor.fit must return parameters with the structure and shapes that init gave.")
            params = jax.tree.map(lambda leaf, old: np.array(leaf, old.dtype), params, initial)
            return [params, {name: float(value) for name, value in merge_metrics(metrics).items()}]

        params, self.counters.unlogged_metrics = self._hosts.gather_results(fit_on_primary_host)[0]
        params = jax.device_put(params, self.compiled.replicated)
        self.state, self.raw_transitions = self.state._replace(preprocessor=params), None
        del self.replay  # so that the device need not hold two buffers
        self.replay = self._create_replay()
        for each in transitions:
            self._store_transitions(each)

    def pop_metrics(self) -> Row:
        """The counters, and the means since the last call. Waits for the device."""
        self.check_finite()
        counters, (sums, counts) = self.counters, np.array(self.state.metric_accumulator, np.float64)
        row: Row = {name: getattr(counters, name) for name in ("step", "simulator_steps", "episodes", "updates")}
        if counters.unlogged_returns:
            row["return"] = float(np.mean(counters.unlogged_returns))
        totals = zip(self.compiled.metric_names, sums, counts, strict=True)
        row |= counters.unlogged_metrics | {name: total / count for name, total, count in totals if count}
        counters.unlogged_returns, counters.unlogged_metrics = [], {}
        zeros = jax.device_put(np.zeros(self.state.metric_accumulator.shape, np.float32), self.compiled.replicated)
        self.state = self.state._replace(metric_accumulator=zeros)
        return row

    def check_finite(self) -> None:
        """Raises `Stop`, naming the quantity, if a metric or a parameter is NaN or infinite."""
        learned = self.state.agent._asdict() | {"preprocessor": self.state.preprocessor}
        (sums, _), is_finite = jax.device_get(
            (self.state.metric_accumulator, self.compiled.compute_finite_flags(learned))
        )
        values = dict(zip(self.compiled.metric_names, sums, strict=True)) | self.counters.unlogged_metrics
        # The critic's loss is the first cause of most failures.
        names = sorted(
            (name for name in values if not np.isfinite(values[name])), key=lambda name: name != "critic_loss"
        )
        names += [name for name, finite in flatten_with_paths(is_finite).items() if not finite]
        if names:
            others = f", as are {len(names) - 1} other quantities" if len(names) > 1 else ""
            raise Stop(f"{names[0]} is NaN or infinite{others}.")

    def _create_replay(self) -> ReplayBufferState:
        return self.compiled.create_replay(self._first_frames, self.state.preprocessor, self.state.seed)

    def _store_transitions(self, transitions: TransitionBatch) -> None:
        if self.raw_transitions is not None:
            self.raw_transitions.append(transitions)
        else:
            state = self.state
            self.replay = self.compiled.insert_transitions(self.replay, transitions, state.preprocessor, state.seed)
