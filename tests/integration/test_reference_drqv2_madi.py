"""DrQ-v2 and MaDi against three updates of their authors' PyTorch code, run in float64.

The files hold the weights, the batch, the random numbers and the results, from facebookresearch/drqv2 at c0c650b and
bramgrooten/mask-distractions at 70982ce.
"""

import functools
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from simgrl_jax import augment
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.learners.sac import split_gaussian
from simgrl_jax.agents.parts import UpdateContext, UpdateRandomness
from simgrl_jax.agents.policy_model import make_policy_model
from simgrl_jax.agents.update import initialize_agent, update_agent
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.networks import torch_weights
from simgrl_jax.networks.torch_weights import convert_convolutions, get_numbered_layers, select_prefix
from simgrl_jax.pytrees import flatten_with_paths
from simgrl_jax.replay.buffer import Batch

ACTION_SIZE = 3


@pytest.fixture(autouse=True, scope="module")
def highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


def load_values(name):
    with np.load(Path(__file__).parents[1] / "reference" / f"{name}.npz") as file:
        return dict(file)


def rename_prefixes(arrays, replacements):
    return {
        new + name: array for old, new in replacements.items() for name, array in select_prefix(arrays, old).items()
    }


def convert_drqv2(arrays, critic_name="critic"):
    """The authors' critic and actor, through the names of the SVEA code that the product converts."""
    projection = "encoder.projection.projection."
    critic = {"encoder.convnet.": "encoder.shared_cnn.layers.", f"{critic_name}.trunk.": projection}
    critic |= {f"{critic_name}.{head}.": f"{head}.trunk." for head in ("Q1", "Q2")}
    actor = {"actor.trunk.": projection, "actor.policy.": "mlp."}
    return (
        torch_weights.convert_critic(rename_prefixes(arrays, critic)),
        torch_weights.convert_actor(rename_prefixes(arrays, actor), 32),
    )


def convert_madi(arrays, critic_name="critic"):
    critic = torch_weights.convert_critic(select_prefix(arrays, f"{critic_name}."))
    trunk = {"trunk": critic.trunk, "masker": convert_convolutions(get_numbered_layers(arrays, "masker.layers."))}
    return critic._replace(trunk=trunk), torch_weights.convert_actor(select_prefix(arrays, "actor."), 6)


def run_updates(values, convert, make_inputs, **overrides):
    """The agent before and after each update. The `paper` preset supplies everything but `overrides`."""
    settings = resolve_settings(Config(task="cartpole_swingup", eval_modes=(), **overrides), "paper")
    algorithm = make_algorithm(settings)
    networks = make_policy_model(settings, algorithm, ACTION_SIZE).networks
    weights = select_prefix(values, "weights/")
    variables = convert(weights)
    assert jax.tree.map(np.shape, variables) == jax.tree.map(np.shape, networks.get_shapes())
    agent = jax.jit(functools.partial(initialize_agent, algorithm, networks))(*variables, jax.random.key(0))
    agents, metrics = [agent._replace(target=convert(weights, "critic_target")[0])], []

    @functools.partial(jax.jit, static_argnums=0)
    def update(updates_actor, *inputs):
        return update_agent(UpdateContext(algorithm, networks, *inputs), updates_actor=updates_actor)

    for index in range(3):
        observation, next_observation, discount, strong, update_count = make_inputs(index)
        action = values["action"]
        batch = Batch(observation, action, values["reward"], discount, next_observation, action[:, None], np.ones(4))
        draws = UpdateRandomness(values["noise_next"][index], values["noise_actor"][index], jax.random.key(0), strong)
        agent, row = update(index % algorithm.learner.actor_interval == 0, batch, draws, agents[-1], update_count)
        agents.append(agent)
        metrics.append(row)
    return SimpleNamespace(
        values=values, convert=convert, learner=algorithm.learner, networks=networks, agents=agents, metrics=metrics
    )


@pytest.fixture(scope="module")
def drqv2(highest_precision):
    values = load_values("drqv2")

    def make_inputs(index):
        frames = (augment.shift(values[name], values[f"shift_{name}"][index]) for name in ("obs", "next_obs"))
        return *frames, values["discount"], None, values["step"][index]

    # The authors' schedule is over 7 steps, so here their step serves as the update count.
    return run_updates(
        values, convert_drqv2, make_inputs, algorithm="drqv2", projection=5, hidden=16, drqv2_noise_updates=7
    )


@pytest.fixture(scope="module")
def madi(highest_precision):
    values = load_values("madi")
    strong = values["overlay_image"], np.zeros((4, 2), np.int32)
    return run_updates(
        values,
        convert_madi,
        lambda index: (values["obs"], values["next_obs"], 0.99 * values["not_done"], strong, index),
        algorithm="madi",
        filters=6,
        projection=10,
        hidden=24,
        madi_filters=5,
        madi_learning_rate=float(values["masker_learning_rate"]),
    )


@pytest.fixture(params=["drqv2", "madi"])
def case(request):
    return request.getfixturevalue(request.param)


@functools.partial(jax.jit, static_argnums=0)
def compute_outputs(networks, agent, frames, action):
    features = networks.encode(agent.critic.trunk, frames)
    outputs = {
        "mean_action": networks.select_actions(agent.critic.trunk, agent.actor, frames),
        "q": networks.q(agent.critic, features, action),
        "target_critic_q": networks.q(agent.target, networks.encode(agent.target.trunk, frames), action),
    }
    if agent.log_temperature is None:
        return outputs
    masker = {"params": agent.critic.trunk["masker"]}
    return outputs | {
        "log_std": split_gaussian(networks.apply_actor(agent.actor, features))[1],
        "log_alpha": agent.log_temperature,
        "mask": networks.encoder.masker.apply(masker, frames[:1] / 255, networks.convolution)[..., 0],
    }


@pytest.mark.parametrize("stage, index, tolerance", [("before", 0, 5e-5), ("after", 3, 5e-4)])
def test_reference_outputs(case, stage, index, tolerance):
    tolerances = {"log_std": 4 * tolerance if index else tolerance, "log_alpha": 1e-6}
    for name, actual in compute_outputs(
        case.networks, case.agents[index], case.values["obs"], case.values["action"]
    ).items():
        expected = case.values[f"{stage}/{name}"]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerances.get(name, tolerance), err_msg=name)


def test_reference_losses(case):
    for name, expected in select_prefix(case.values, "loss/").items():
        key = f"{name.replace('alpha', 'temperature')}_loss"
        np.testing.assert_allclose([row[key] for row in case.metrics if key in row], expected, rtol=1e-3, atol=1e-3)


def test_reference_gradients(case):
    """After one step, Adam's first moment is a tenth of the gradient that the update used."""
    agent = case.agents[1]
    moments = flatten_with_paths({"critic": agent.critic_optimizer, "actor": agent.actor_optimizer})
    actual = {
        f"{name.partition('.')[0]}.{name.partition('.mu.')[2]}": moments[name] for name in moments if ".mu." in name
    }
    critic, actor = case.convert(select_prefix(case.values, "gradients/"))
    expected = flatten_with_paths({"critic": critic, "actor": actor})
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(
            10 * actual[name], gradient, rtol=0, atol=1e-5 + 2e-3 * abs(gradient).max(), err_msg=name
        )


def test_reference_drqv2_exploration_and_noise_schedule(drqv2):
    values, agent = drqv2.values, drqv2.agents[0]
    np.testing.assert_allclose([row["exploration_noise"] for row in drqv2.metrics], values["stddev"], rtol=1e-6)
    features = drqv2.networks.encode(agent.critic.trunk, values["obs"][:1])
    action = drqv2.learner.explore(drqv2.networks, agent, features, values["act/noise"][None], values["act/step"])
    np.testing.assert_allclose(action[0], values["act/action"], rtol=0, atol=5e-5)
    assert drqv2.learner.compute_noise_scale(1000) == pytest.approx(0.1)
