"""Runs one compiled update, with an actor step, on random transitions. Compilations and results are cached."""

import functools
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.distributed.devices import make_mesh
from simgrl_jax.envs.interface import EnvInfo
from simgrl_jax.replay import buffer
from simgrl_jax.training.compiled_functions import CompiledFunctions
from simgrl_jax.training.overlay_bank import get_overlay_image_size

ENV_INFO = EnvInfo(action_size=2, episode_steps=40)  # finger_spin's, at the debug preset's action repeat
_jit = jax.jit


def jit_unoptimized(function, **options):
    """`jax.jit` without machine code optimization, which compiles in a third of the time."""
    compiler_options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    return _jit(function, **options | {"compiler_options": compiler_options})


def _jit_top_level_unoptimized(function, **options):
    # A nested `jit` cannot have compiler options.
    return (jit_unoptimized if "compiler_options" in options else _jit)(function, **options)


def make_settings(preset="debug", **overrides):
    return resolve_settings(Config(**{"task": "finger_spin"} | overrides), preset)


@functools.cache
def get_compiled_functions(device_count, **overrides):
    defaults = {"num_envs": 1, "eval_modes": (), "devices": device_count, "warmup_steps": 4, "warmup_updates": 1}
    settings = make_settings(**defaults | overrides)
    algorithm, mesh = make_algorithm(settings), make_mesh(jax.devices(), device_count)
    with mock.patch("jax.jit", _jit_top_level_unoptimized):
        return CompiledFunctions(settings, algorithm, ENV_INFO, mesh)


@functools.cache
def get_random_replay(capacity, frame_size):
    rng, flags = np.random.default_rng(0), np.zeros(1, bool)
    frames = rng.integers(0, 256, (25, 1, frame_size, frame_size, 3), np.uint8)
    create_buffer = functools.partial(buffer.create_buffer, capacity=capacity, stack_size=3, **ENV_INFO._asdict())
    replay = jax.jit(create_buffer)(frames[0])
    for frame in frames[1:]:
        transitions = buffer.TransitionBatch(rng.uniform(-1, 1, (1, 2)), frame, rng.random(1), flags, flags, frame)
        replay = jax.jit(buffer.insert_transitions)(replay, transitions)
    return replay


@functools.cache
def get_update_inputs(**overrides):
    """The training state, the replay buffer and the overlay images.

    No parameter is 0 or equal to its target, so that using the wrong one changes the result.
    """
    compiled, rng = get_compiled_functions(1, **overrides), np.random.default_rng(0)

    def perturb_leaf(path, leaf):
        return leaf if "optimizer" in str(path) else leaf + rng.normal(0, 0.03, leaf.shape).astype(np.float32)

    settings, state = compiled.settings, jax.device_get(compiled.initialize_state(0))
    size = get_overlay_image_size(settings, compiled.algorithm)
    return (
        state._replace(agent=jax.tree.map_with_path(perturb_leaf, state.agent)),
        get_random_replay(settings.replay_capacity, compiled.rendered_size),
        rng.integers(0, 256, (settings.overlay_bank, size, size, 3), np.uint8) if size else None,
    )


@functools.cache
def run_one_update(device_count, **overrides):
    """The agent `before` and `after` the update, and its `metrics`."""
    compiled, inputs = get_compiled_functions(device_count, **overrides), get_update_inputs(**overrides)
    # Copied, because the update donates its first argument.
    state = compiled.run_updates(*jax.device_put(jax.tree.map(np.array, inputs), compiled.replicated), (True,))
    metrics = dict(zip(compiled.metric_names, np.asarray(state.metric_accumulator)[0], strict=True))
    return SimpleNamespace(before=inputs[0].agent, after=state.agent, metrics=metrics)


def sample_batch_and_draws(compiled, seed, replay, images):
    """The batch and the random values of a run's first update."""
    step = compiled.make_update_context(None, seed, 0, replay, images, True)
    return step.batch, step.draws


def get_gradients(agent):
    """The flat gradients of the agent's first update, from Adam's first moments, as a list for each optimizer.

    The critic's list has its trunk, projection and heads. The auxiliary task's has each tree that it trains.
    """

    def is_adam_state(node):
        return isinstance(node, optax.ScaleByAdamState)

    def find_moments(state):
        return [node.mu for node in jax.tree.leaves(state, is_adam_state) if is_adam_state(node)]

    # A partitioned optimizer has several Adam states, each with a part of the critic's parameters.
    critic_moments = zip(*find_moments(agent.critic_optimizer), strict=True)
    return {
        "critic": [10 * flatten_tree(moment) for moment in critic_moments],
        "actor": [10 * flatten_tree(moment) for moment in find_moments(agent.actor_optimizer)],
        "temperature": [2 * flatten_tree(moment) for moment in find_moments(agent.temperature_optimizer)],
        "auxiliary": [10 * flatten_tree(moment) for moments in find_moments(agent.auxiliary) for moment in moments],
    }


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_trees_close(actual_tree, expected_tree):
    """Each expected leaf is nonzero, and the error is within 0.1% of its largest magnitude."""
    for actual, expected in zip(jax.tree.leaves(actual_tree), jax.tree.leaves(expected_tree), strict=True):
        assert abs(expected).max() > 0
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * abs(expected).max())
