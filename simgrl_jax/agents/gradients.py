"""Computes and applies gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from simgrl_jax.agents.metrics import merge_metrics, split_loss_output
from simgrl_jax.agents.parts import LossOutput, Metrics, UpdateContext


def apply_gradients(optimizer: optax.GradientTransformation, params: Any, state: Any, gradient: Any) -> tuple[Any, Any]:
    """The parameters and the optimizer's state after one step."""
    updates, state = optimizer.update(gradient, state, params)
    return optax.apply_updates(params, updates), state


def accumulate_gradients(
    compute_loss: Callable[..., LossOutput], params: Any, step: UpdateContext, per_sample: jax.Array
) -> tuple[LossOutput, Any]:
    """The output and the gradient of `compute_loss(params, step, per_sample)`, which must be a mean over samples.

    On a device where that is faster, the batch is split into microbatches that reuse one working memory.
    """

    def compute_output(params: Any, step: UpdateContext, per_sample: jax.Array) -> tuple[jax.Array, Metrics]:
        loss, metrics = split_loss_output(compute_loss(params, step, per_sample))
        return loss, merge_metrics(metrics)

    compute_gradient = jax.value_and_grad(compute_output, has_aux=True)
    count = step.networks.count_gradient_microbatches(step.initial_state.critic.trunk, len(per_sample))

    def add_microbatch(total: Any, index: jax.Array) -> tuple[Any, Any]:
        def select_rows(array: jax.Array) -> jax.Array:
            is_per_sample = jnp.shape(array)[:1] == (len(per_sample),)  # else a scalar, or of an auxiliary batch
            return array.reshape(count, -1, *array.shape[1:])[index] if is_per_sample else array

        batch, draws, values = jax.tree.map(select_rows, (step.batch, step.draws, per_sample))
        output, gradient = compute_gradient(params, step._replace(batch=batch, draws=draws), values)
        return jax.tree.map(lambda total, term: total + term / count, total, gradient), output

    if count == 1:
        (loss, metrics), gradient = compute_gradient(params, step, per_sample)
    else:
        gradient, outputs = jax.lax.scan(add_microbatch, jax.tree.map(jnp.zeros_like, params), jnp.arange(count))
        loss, metrics = jax.tree.map(jnp.mean, outputs)
    return (loss, metrics) if metrics else loss, gradient
