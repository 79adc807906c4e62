"""Compares the production update and convolution kernels with values from the authors' PyTorch code in float64."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import reference_files

from simgrl_jax.agents.algorithms.sgqn import compute_saliency_mask
from simgrl_jax.agents.attribution import compute_attribution
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.learners.sac import split_gaussian
from simgrl_jax.agents.parts import UpdateContext, UpdateRandomness
from simgrl_jax.agents.update import initialize_agent, update_agent
from simgrl_jax.analysis import tid
from simgrl_jax.config.settings import Settings
from simgrl_jax.distributed.devices import make_mesh
from simgrl_jax.envs.interface import EnvInfo
from simgrl_jax.networks.convolution.cpu import CpuKernels
from simgrl_jax.networks.convolution.stack import ConvolutionConfig
from simgrl_jax.networks.torch_weights import (
    convert_actor,
    convert_convolutions,
    convert_critic,
    get_numbered_layers,
    infer_sizes,
    move_channels_last,
    select_prefix,
)
from simgrl_jax.replay.buffer import Batch
from simgrl_jax.training.compiled_functions import CompiledFunctions

CPU_CASES = ["simgrl+winograd"] if jax.default_backend() == "cpu" else []


@pytest.fixture(autouse=True, scope="module")
def highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


def convert_decoder(arrays):
    channels = arrays["conv1.weight"].shape[1]
    linear = {
        "kernel": move_channels_last(arrays["proj.weight"].T, channels),
        "bias": move_channels_last(arrays["proj.bias"], channels),
    }
    return {"linear": linear} | convert_convolutions(get_numbered_layers(arrays, "conv"))


@functools.cache
def load_case(case_name):
    """The reference `values`, and the `algorithm`, `networks` and `agent` that have the authors' initial weights."""
    name, _, uses_winograd = case_name.partition("+")
    values = reference_files.load(name)
    sizes = infer_sizes(select_prefix(values, "weights/critic."))
    assert make_algorithm(Settings(algorithm=name)).encoder.frame_layers == sizes.get("frame_layers", 0)

    settings = Settings(algorithm=name, **sizes)
    algorithm = make_algorithm(settings)
    if decoder := select_prefix(values, "weights/decoder."):
        filters = tuple(decoder[f"conv{number}.weight"].shape[1] for number in (1, 2, 3))
        algorithm = dataclasses.replace(algorithm, auxiliary=dataclasses.replace(algorithm.auxiliary, filters=filters))
    info = EnvInfo(action_size=values["action"].shape[1], episode_steps=1)
    networks = CompiledFunctions(settings, algorithm, info, make_mesh(jax.devices()[:1])).networks
    if uses_winograd:  # On a CPU the paper's sizes use Winograd and microbatches, and these small ones would not.
        kernels = CpuKernels(min_winograd_channels=1, gradient_batch_size=2)
        networks = dataclasses.replace(networks, convolution=ConvolutionConfig(kernels))

    shapes = jax.eval_shape(
        functools.partial(initialize_agent, algorithm, networks), *networks.get_shapes(), jax.random.key(0)
    )
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    agent = zeros._replace(
        critic=convert_critic(select_prefix(values, "weights/critic.")),
        target=convert_critic(select_prefix(values, "weights/critic_target.")),
        actor=convert_actor(select_prefix(values, "weights/actor."), sizes["filters"]),
        log_temperature=values["before/log_alpha"],
        auxiliary=zeros.auxiliary._replace(decoder=convert_decoder(decoder)) if decoder else None,
    )
    assert jax.tree.map(np.shape, agent) == jax.tree.map(np.shape, zeros)
    return SimpleNamespace(values=values, algorithm=algorithm, networks=networks, agent=agent)


@pytest.fixture(scope="module", params=["simgrl", "svea", "sgqn", *CPU_CASES])
def trajectory(request, highest_precision):
    """A case with the `agents` before and after each of three updates, and the `metrics` of each update."""
    case = load_case(request.param)
    values, action = case.values, case.values["action"]
    batch = Batch(
        observation=values["obs"],
        action=action,
        reward=values["reward"],
        discount=0.99 * values["not_done"],
        next_observation=values["next_obs"],
        actions=action[:, None],
        step_count=np.ones(len(action), np.int32),
    )
    overlay = values["overlay_image"], values.get("overlay_velocity", np.zeros((len(action), 2), np.int32))

    @functools.partial(jax.jit, static_argnames="updates_actor")
    def run_update(agent, batch, draws, update_count, updates_actor):
        step = UpdateContext(case.algorithm, case.networks, batch, draws, agent, update_count)
        return update_agent(step, updates_actor=updates_actor)

    agents, metrics = [case.agent], []
    for index in range(3):
        draws = UpdateRandomness(
            next_noise=values["noise_next"][index],
            actor_noise=values["noise_actor"][index],
            dropout=jax.random.key(0),
            strong=overlay,
            critic=values["mask_fill"][index] / 255 if "mask_fill" in values else None,
        )
        agent, row = run_update(agents[-1], batch, draws, index, index % case.algorithm.learner.actor_interval == 0)
        agents.append(agent)
        metrics.append(row)
    return SimpleNamespace(values=values, networks=case.networks, agents=agents, metrics=metrics)


@functools.partial(jax.jit, static_argnums=0)
def compute_outputs(networks, agent, frames, action):
    features = networks.encode(agent.critic.trunk, frames)
    return {
        "mean_action": networks.select_actions(agent.critic.trunk, agent.actor, frames),
        "log_std": split_gaussian(networks.apply_actor(agent.actor, features))[1],
        "q": networks.q(agent.critic, features, action),
        "target_critic_q": networks.q(agent.target, networks.encode(agent.target.trunk, frames), action),
        "log_alpha": agent.log_temperature,
    }


def test_initial_outputs_match_reference(trajectory):
    values = trajectory.values
    outputs = compute_outputs(trajectory.networks, trajectory.agents[0], values["obs"], values["action"])
    for name, actual in outputs.items():
        np.testing.assert_allclose(actual, values[f"before/{name}"], rtol=0, atol=5e-5, err_msg=name)


def test_gradients_match_reference(trajectory):
    """After one step, Adam's first moment is 0.1 times the gradient that the update applied."""
    agent, channels = trajectory.agents[1], trajectory.networks.encoder.filters[-1]
    moments = agent.critic_optimizer[0].mu, agent.actor_optimizer[0].mu
    gradients = (
        convert_critic(select_prefix(trajectory.values, "gradients/critic.")),
        convert_actor(select_prefix(trajectory.values, "gradients/actor."), channels),
    )

    def compare_leaf(path, moment, gradient):
        # The two Q heads are stacked in one array, but each has its own tolerance.
        for actual, expected in zip(moment, gradient, strict=True) if "twins" in str(path) else [(moment, gradient)]:
            np.testing.assert_allclose(
                10 * actual, expected, rtol=0, atol=1e-5 + 2e-3 * abs(expected).max(), err_msg=str(path)
            )

    jax.tree.map_with_path(compare_leaf, moments, gradients)


def test_losses_match_reference(trajectory):
    for name, expected in select_prefix(trajectory.values, "loss/").items():
        key = f"{name.replace('alpha', 'temperature')}_loss"
        actual = [row[key] for row in trajectory.metrics if key in row]
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_outputs_after_three_updates_match_reference(trajectory):
    tolerances = {"mean_action": 2e-3, "q": 2e-3, "log_std": 1e-2, "target_critic_q": 5e-4, "log_alpha": 1e-6}
    values = trajectory.values
    outputs = compute_outputs(trajectory.networks, trajectory.agents[3], values["obs"], values["action"])
    for name, actual in outputs.items():
        np.testing.assert_allclose(actual, values[f"after/{name}"], rtol=0, atol=tolerances[name], err_msg=name)


@pytest.mark.parametrize("name", ["simgrl", "sgqn", "sgqn+winograd"])
def test_attribution_and_mask_match_reference(name):
    case = load_case(name)
    values, networks = case.values, case.networks

    @jax.jit
    def compute_attribution_and_mask(critic, frames, action):
        clean = networks.encode_guided(critic.trunk, frames)
        attribution = compute_attribution(networks, critic, clean, action)
        if name.startswith("sgqn"):
            return attribution, compute_saliency_mask(networks, critic, clean, action, 0.95)[..., 0]
        return attribution, tid.salient(tid.magnitude(networks, critic, frames, action), values["object_mask"], 0.95)

    attribution, mask = compute_attribution_and_mask(case.agent.critic, values["obs"], values["action"])
    expected = values["attribution"]
    np.testing.assert_allclose(attribution[: len(expected)] / 255, expected, rtol=0, atol=1e-4 * abs(expected).max())
    assert np.sum(mask != values["attribution_mask_95"]) <= 8


def test_tid_matches_reference():
    case = load_case("simgrl")
    values = case.values

    @jax.jit
    def compute_tid(critic, frames, action, objects):
        magnitude = tid.magnitude(case.networks, critic, frames, action)
        return {str(rho): tid.tid(tid.salient(magnitude, objects, rho), objects) for rho in ("auto", 0.9, 0.95)}

    for rho, actual in compute_tid(case.agent.critic, values["obs"], values["action"], values["object_mask"]).items():
        score, variance = values[f"tid/{rho}"]
        np.testing.assert_allclose(np.mean(actual.score), score, rtol=0, atol=1e-3, err_msg=rho)
        np.testing.assert_allclose(np.mean(actual.variance), variance, rtol=0, atol=0.3, err_msg=rho)
