"""The compiled functions of a run. The seed is an argument of each, so all seeds share one compilation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from simgrl_jax import augment
from simgrl_jax.agents.parts import AgentState, Algorithm, Metrics, SamplingContext, UpdateContext
from simgrl_jax.agents.policy_model import make_policy_model
from simgrl_jax.agents.update import initialize_agent, prepare_batch, update_agent
from simgrl_jax.config.settings import Settings
from simgrl_jax.distributed.devices import BATCH_AXIS
from simgrl_jax.envs.interface import EnvInfo
from simgrl_jax.networks.convolution.selection import choose_kernels
from simgrl_jax.networks.convolution.stack import ConvolutionConfig
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic
from simgrl_jax.replay import buffer
from simgrl_jax.replay.buffer import ReplayBufferState, TransitionBatch
from simgrl_jax.training.overlay_bank import get_overlay_image_size
from simgrl_jax.training.randomness import Stream, make_stream_key


class TrainingState(NamedTuple):
    """The device's state, apart from the replay buffer."""

    agent: AgentState
    preprocessor: Params  # None without one
    seed: jax.Array
    update_count: jax.Array
    metric_accumulator: jax.Array  # [2, len(metric_names)]: each metric's sum and count since the last log row


class CompiledFunctions:
    """Parameters and the replay buffer are replicated on every device of the mesh, and only a batch is sharded."""

    def __init__(self, settings: Settings, algorithm: Algorithm, info: EnvInfo, mesh: Mesh) -> None:
        self.settings, self.algorithm, self.info, self.mesh = settings, algorithm, info, mesh
        model = make_policy_model(settings, algorithm, info.action_size)
        kernels = choose_kernels(settings.kernels, mesh.local_devices[0], settings.precision)
        self.networks = dataclasses.replace(model.networks, convolution=ConvolutionConfig(kernels, mesh))
        self.rendered_size = model.rendered_size
        self.replicated = NamedSharding(mesh, P())
        options = {"xla_gpu_deterministic_ops": settings.deterministic} if mesh.devices[0].platform == "gpu" else {}
        jit: Callable[..., Any] = functools.partial(jax.jit, out_shardings=self.replicated, compiler_options=options)

        # These two are inlined. As `jit`s, they are traced once for both `metric_names` and their callers.
        self._initialize_agent = jax.jit(self._make_agent)
        self._update_agent = jax.jit(self._run_update, static_argnums=5, inline=True)
        self._initialize_state = jit(self._make_state)
        self.create_replay = jit(self._create_replay)
        self.insert_transitions = jit(self._insert_transitions, donate_argnums=0)
        self.select_actions = jit(self._select_actions)
        self.run_updates = jit(self._run_updates, donate_argnums=0, static_argnums=3)
        self.compute_finite_flags = jit(lambda tree: jax.tree.map(lambda leaf: jnp.isfinite(leaf).all(), tree))

    @functools.cached_property
    def metric_names(self) -> tuple[str, ...]:
        """The columns of the accumulator. This traces the update, so an invalid component raises its error here."""
        settings, size = self.settings, self.rendered_size
        seed = jax.ShapeDtypeStruct((), jnp.int32)
        first_frames = jax.ShapeDtypeStruct((settings.num_envs, size, size, 3), jnp.uint8)
        agent = self._initialize_agent.eval_shape(*self.networks.get_shapes(), seed)
        replay = jax.eval_shape(self._create_replay, first_frames, jax.eval_shape(self._make_preprocessor, seed), seed)
        image_size = get_overlay_image_size(settings, self.algorithm)
        images = image_size and jax.ShapeDtypeStruct((settings.overlay_bank, image_size, image_size, 3), jnp.uint8)
        arguments = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.replicated),
            (agent, seed, seed, replay, images),
        )
        return tuple(self._update_agent.eval_shape(*arguments, True)[1])

    def initialize_state(self, seed: int) -> TrainingState:
        # The initializers call back to the host, so they run on one device, outside the cached compilations.
        variables = jax.jit(
            lambda seed: self.networks.initialize(self._make_parameter_key(seed, 1)),
            compiler_options={"xla_backend_optimization_level": 0},
        )(seed)
        return self._initialize_state(*jax.device_get(variables), jnp.int32(seed))

    def make_update_context(
        self,
        agent: AgentState,
        seed: jax.Array,
        update_count: jax.Array,
        replay: ReplayBufferState,
        images: jax.Array | None,
        updates_actor: bool,
    ) -> UpdateContext:
        """Samples the batch and the random values of the update that follows `update_count` others."""
        settings = self.settings

        def sample_batch(batch_size: int, key: jax.Array) -> buffer.Batch:
            batch = buffer.sample_batch(key, replay, batch_size, discount=settings.discount, n_step=settings.n_step)
            return jax.lax.with_sharding_constraint(batch, NamedSharding(self.mesh, P(BATCH_AXIS)))

        batch_key, key = jax.random.split(jax.random.fold_in(make_stream_key(seed, Stream.UPDATES), update_count))
        context = SamplingContext(
            algorithm=self.algorithm,
            batch=sample_batch(settings.batch_size, batch_key),
            images=images,
            sample_auxiliary_batch=functools.partial(
                sample_batch, settings.auxiliary_batch_size or 2 * settings.batch_size
            ),
            update_count=update_count,
        )
        # Without the barrier, XLA fuses the gathers into the encoder's input layout, in a much slower kernel.
        batch, draws = jax.lax.optimization_barrier(prepare_batch(key, context, updates_actor=updates_actor))
        return UpdateContext(self.algorithm, self.networks, batch, draws, agent, update_count)

    @staticmethod
    def _make_parameter_key(seed: jax.Array, index: int) -> jax.Array:
        return jax.random.fold_in(make_stream_key(seed, Stream.PARAMETERS), index)

    def _make_agent(self, critic: Critic, actor: Params, seed: jax.Array) -> AgentState:
        return initialize_agent(self.algorithm, self.networks, critic, actor, self._make_parameter_key(seed, 0))

    def _make_preprocessor(self, seed: jax.Array) -> Params:
        preprocessor = self.algorithm.preprocessor
        return preprocessor.init(self._make_parameter_key(seed, 2), self.rendered_size) if preprocessor else None

    def _make_state(self, critic: Critic, actor: Params, seed: jax.Array) -> TrainingState:
        agent, accumulator = self._initialize_agent(critic, actor, seed), jnp.zeros((2, len(self.metric_names)))
        return TrainingState(agent, self._make_preprocessor(seed), seed, jnp.int32(0), accumulator)

    def _preprocess(self, frames: Any, params: Params, seed: jax.Array, index: jax.Array | int) -> Any:
        if not (preprocessor := self.algorithm.preprocessor):
            return frames
        with self.networks.set_matmul_precision():
            key = jax.random.fold_in(make_stream_key(seed, Stream.PREPROCESSING), index)
            return preprocessor.apply(params, frames, key)

    def _create_replay(self, first_frames: jax.Array, preprocessor: Params, seed: jax.Array) -> ReplayBufferState:
        return buffer.create_buffer(
            self._preprocess(first_frames, preprocessor, seed, 0),
            capacity=self.settings.replay_capacity,
            stack_size=self.settings.frames,
            action_size=self.info.action_size,
            episode_steps=self.info.episode_steps,
        )

    def _insert_transitions(
        self, replay: ReplayBufferState, transitions: TransitionBatch, preprocessor: Params, seed: jax.Array
    ) -> ReplayBufferState:
        if self.algorithm.preprocessor:
            index = 2 * replay.metadata.step_count
            frame = self._preprocess(transitions.frame, preprocessor, seed, index + 1)
            first_frame = jax.lax.cond(
                jnp.logical_or(transitions.terminated, transitions.truncated).any(),
                lambda: self._preprocess(transitions.first_frame, preprocessor, seed, index + 2),
                lambda: frame,  # not read
            )
            transitions = transitions._replace(frame=frame, first_frame=first_frame)
        return buffer.insert_transitions(replay, transitions)

    def _select_actions(self, state: TrainingState, replay: ReplayBufferState) -> jax.Array:
        # The batch of E observations is too small to shard.
        convolution = dataclasses.replace(self.networks.convolution, mesh=None)
        networks = dataclasses.replace(self.networks, convolution=convolution)
        key = jax.random.fold_in(make_stream_key(state.seed, Stream.ACTIONS), replay.metadata.step_count)
        noise = jax.random.normal(key, (self.settings.num_envs, self.info.action_size))
        with networks.set_matmul_precision():
            features = networks.encode_center(state.agent.critic.trunk, buffer.get_observations(replay))
            return self.algorithm.learner.explore(networks, state.agent, features, noise, state.update_count)

    @augment.skip_range_checks()  # Its floats derive from the replay buffer's uint8 frames.
    def _run_update(
        self,
        agent: AgentState,
        seed: jax.Array,
        update_count: jax.Array,
        replay: ReplayBufferState,
        images: jax.Array | None,
        updates_actor: bool,
    ) -> tuple[AgentState, Metrics]:
        with self.networks.set_matmul_precision():
            step = self.make_update_context(agent, seed, update_count, replay, images, updates_actor)
            return update_agent(step, updates_actor=updates_actor)

    def _run_updates(
        self, state: TrainingState, replay: ReplayBufferState, images: jax.Array | None, actor_flags: tuple[bool, ...]
    ) -> TrainingState:
        """One update for each of `actor_flags`. They are static, because a traced condition can wait for the host."""
        agent, preprocessor, seed, update_count, accumulator = state
        for updates_actor in actor_flags:
            agent, metrics = self._update_agent(agent, seed, update_count, replay, images, updates_actor)
            sums = [metrics.get(name, 0) for name in self.metric_names]
            accumulator += jnp.array([sums, [name in metrics for name in self.metric_names]])
            update_count += 1
        return TrainingState(agent, preprocessor, seed, update_count, accumulator)
