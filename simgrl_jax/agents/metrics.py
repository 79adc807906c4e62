"""Collects the named metrics that components return."""

import re

import jax
import jax.numpy as jnp

from simgrl_jax.agents.parts import LossOutput, Metrics
from simgrl_jax.errors import Refusal

# The other keys of a log row. `mode` marks a row as an evaluation.
_RESERVED_NAMES = ("step", "simulator_steps", "episodes", "updates", "elapsed_seconds", "return", "mode")


def split_loss_output(output: LossOutput) -> tuple[jax.Array, Metrics]:
    return output if isinstance(output, tuple) else (output, {})


def name_loss_output(name: str, output: LossOutput) -> Metrics:
    """The metrics of `output`, with its loss under `name`."""
    loss, metrics = split_loss_output(output)
    return merge_metrics({name: loss}, metrics)


def merge_metrics(*groups: Metrics) -> Metrics:
    """All metrics as float32 scalars. Raises `Refusal` for an invalid or repeated name, or a non-scalar value."""
    merged: Metrics = {}
    for name, value in (item for group in groups for item in group.items()):
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w./-]*", name)):
            raise Refusal(f"The metric name {name!r} must consist of letters, digits and _ . / - only.")
        if name in merged or name in _RESERVED_NAMES:
            raise Refusal(f"The metric name {name!r} is already in use. Choose another.")
        if jnp.ndim(value):
            raise Refusal(f"The metric {name} must be a scalar, but has shape {jnp.shape(value)}. Return its mean.")
        merged[name] = jnp.asarray(value, jnp.float32)
    return merged
