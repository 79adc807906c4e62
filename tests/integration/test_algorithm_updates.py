"""The compiled update of every algorithm, in both precisions and on several devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from updates import (
    ENV_INFO,
    assert_trees_close,
    get_compiled_functions,
    get_gradients,
    get_update_inputs,
    run_one_update,
)

from simgrl_jax.config.algorithms import ALGORITHMS
from simgrl_jax.pytrees import count_bytes
from simgrl_jax.training.resource_estimates import estimate_resources


@pytest.mark.parametrize(
    "overrides",
    [
        *({"algorithm": name} for name in ALGORITHMS),
        {"algorithm": "simgrl", "actor_loss": "sada", "overlay_alpha_spread": 0.25},
    ],
    ids=str,
)
def test_update_changes_every_parameter(overrides):
    result = run_one_update(1, **overrides)
    for field in ("critic", "target", "actor", "log_temperature", "auxiliary"):
        before, after = (jax.tree.leaves_with_path(getattr(agent, field)) for agent in (result.before, result.after))
        for (path, old), (_, new) in zip(before, after, strict=True):
            name = field + jax.tree_util.keystr(path)
            # EAR's auxiliary separator runs only in training mode, so its running statistics are not updated.
            is_unused = field == "auxiliary" and name.endswith(("['mean']", "['variance']"))
            assert np.isfinite(new).all() and np.array_equal(old, new) == is_unused, name


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_update_has_no_host_callback(algorithm):
    compiled, inputs = get_compiled_functions(1, algorithm=algorithm), get_update_inputs(algorithm=algorithm)
    assert "_callback" not in compiled.run_updates.lower(*inputs, (True,)).as_text()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_estimated_agent_size_equals_allocated_size(algorithm):
    compiled, (state, _, _) = get_compiled_functions(1, algorithm=algorithm), get_update_inputs(algorithm=algorithm)
    estimate = estimate_resources(compiled.settings, compiled.algorithm, **ENV_INFO._asdict())
    assert estimate.agent_bytes == count_bytes(state.agent)


def test_shared_projection_is_copied_from_critic_and_gets_no_actor_gradient():
    agent = run_one_update(1, shared_projection=True).after
    jax.tree.map(np.testing.assert_array_equal, agent.actor["projection"], dict(agent.critic.projection))
    moments = agent.actor_optimizer[0].mu
    assert not any(leaf.any() for leaf in jax.tree.leaves(moments["projection"]))
    assert all(leaf.any() for leaf in jax.tree.leaves(moments["perceptron"]))


@pytest.mark.parametrize("algorithm", ["simgrl", "sgqn"])
def test_bfloat16_gradients_match_float32_in_direction_and_norm(algorithm):
    float32_agent, bfloat16_agent = (
        run_one_update(1, algorithm=algorithm, batch_size=32, precision=name).after for name in ("float32", "bfloat16")
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(bfloat16_agent)} == {jnp.dtype("float32"), jnp.dtype("int32")}
    gradients = (jax.tree.leaves(get_gradients(agent)) for agent in (float32_agent, bfloat16_agent))
    for expected, actual in zip(*gradients, strict=True):
        assert not np.array_equal(expected, actual)
        assert expected @ actual / np.linalg.norm(expected) / np.linalg.norm(actual) > 0.99
        assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.05)


@pytest.mark.skipif(len(jax.devices()) < 4, reason="needs four devices")
@pytest.mark.parametrize(("algorithm", "device_count"), [("simgrl", 2), *((name, 4) for name in ALGORITHMS)])
def test_update_is_independent_of_device_count(algorithm, device_count):
    """Compares gradients, because Adam's step is invariant to scaling the gradient by `device_count`."""
    unsharded, sharded = (run_one_update(count, algorithm=algorithm) for count in (1, device_count))
    assert_trees_close(get_gradients(sharded.after), get_gradients(unsharded.after))
    assert sharded.metrics == pytest.approx(unsharded.metrics, rel=1e-4)
    for leaf in jax.tree.leaves(sharded.after):
        replicas = [np.asarray(shard.data) for shard in leaf.addressable_shards]
        assert [replica.shape for replica in replicas] == [leaf.shape] * device_count
        assert len({replica.tobytes() for replica in replicas}) == 1


@pytest.mark.parametrize("algorithm", ["simgrl", "sgqn"])
def test_microbatch_gradients_equal_full_batch_gradients(algorithm):
    full_batch, microbatches = (
        run_one_update(1, algorithm=algorithm, batch_size=32, precision="float32", **overrides)
        for overrides in ({"kernels": "xla"}, {})
    )
    assert_trees_close(get_gradients(microbatches.after), get_gradients(full_batch.after))


@pytest.mark.parametrize("algorithm", ["simgrl", "sgqn", "soda", "ear", "drqv2", "madi"])
def test_float32_products_request_highest_precision(algorithm):
    compiled, inputs = get_compiled_functions(1, algorithm=algorithm), get_update_inputs(algorithm=algorithm)
    for lowered in (compiled.run_updates.lower(*inputs, (True,)), compiled.select_actions.lower(*inputs[:2])):
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
        assert products and all("HIGHEST" in product and "DEFAULT" not in product for product in products)
