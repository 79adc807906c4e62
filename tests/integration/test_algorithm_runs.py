"""Trains, resumes and evaluates the algorithms that have their own state or random values."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
from updates import flatten_tree, get_compiled_functions

from simgrl_jax import load_policy
from simgrl_jax.distributed.hosts import SINGLE_HOST
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.evaluation import scores
from simgrl_jax.evaluation.policy import Policy, make_policy_params
from simgrl_jax.runs.async_writer import AsyncWriter
from simgrl_jax.runs.checkpoints import Checkpoints
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.formatting import describe_protocol
from simgrl_jax.runs.migrations import FORMAT_VERSION
from simgrl_jax.training.checkpointing import restore_checkpoint, save_checkpoint
from simgrl_jax.training.overlay_bank import find_overlay_source
from simgrl_jax.training.trainer import Trainer


@pytest.fixture(scope="module")
def pool():
    with EnvPool(find_renderer("hardware"), 1) as pool:
        yield pool


def make_trainer(compiled, pool):
    """A trainer that reuses the compilations of `compiled`."""
    settings, algorithm = compiled.settings, compiled.algorithm
    with mock.patch("simgrl_jax.training.trainer.CompiledFunctions", return_value=compiled):
        return Trainer(settings, algorithm, compiled.mesh, pool, find_overlay_source(settings, algorithm))


def run_vector_steps(trainer, step_count):
    """Returns a host copy of the resulting state."""
    for _ in range(step_count):
        trainer.run_vector_step()
    return jax.tree.map(np.array, trainer.state)


def save_policy(path, compiled, agent):
    record = dataclasses.asdict(compiled.settings)
    record |= {"format_version": FORMAT_VERSION, "action_size": 2, "step": 0, "overlay_source": "procedural"}
    params = make_policy_params(agent.critic, agent.actor)
    Policy(record, compiled.settings, compiled.algorithm, params, jax.devices()[0]).save(path)


@pytest.mark.parametrize("algorithm", ["soda", "tlda", "ear", "cg2a", "sada", "drqv2", "madi"])
def test_algorithm_trains_resumes_exactly_and_evaluates(algorithm, pool, tmp_path):
    compiled, directory, writer = get_compiled_functions(1, algorithm=algorithm), RunDirectory(tmp_path), AsyncWriter()
    trainer = make_trainer(compiled, pool)
    saved = run_vector_steps(trainer, 7)
    save_checkpoint(trainer, Checkpoints(directory, SINGLE_HOST, writer), 0.0)
    uninterrupted = run_vector_steps(trainer, 4)
    writer.check_jobs(0)
    assert (saved.update_count, uninterrupted.update_count) == (3, 7)

    trainer = make_trainer(compiled, pool)
    restore_checkpoint(trainer, Checkpoints(directory, SINGLE_HOST, writer), pytest.fail)
    assert flatten_tree(run_vector_steps(trainer, 4)).tobytes() == flatten_tree(uninterrupted).tobytes()
    assert ("auxiliary_loss" in trainer.pop_metrics()) == (algorithm in ("soda", "ear"))

    save_policy(directory.policy, compiled, uninterrupted.agent)
    row = scores.evaluate_mode(load_policy(directory.policy, "cpu"), pool, resolve_mode("train"), 1)
    assert row["algorithm"] == algorithm and 0 <= row["mean"] <= 1000
    assert ("(an interpretation)" in describe_protocol(row)) == (algorithm in ("ear", "cg2a"))
