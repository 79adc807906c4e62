"""Converts between an encoder's Flax variables and `Critic.trunk`.

`trunk` holds the parameters by name, and any state collections, such as `batch_stats`, under `COLLECTIONS`. So whatever
saves, copies or passes a trunk includes its state.
"""

from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn
import jax
import optax

from simgrl_jax.errors import Refusal, make_unknown_name_error

COLLECTIONS = "collections"
METRICS = "metrics"  # the collection in which an encoder sows its metrics

Params = Any  # nested dictionaries of float32 arrays


def get_own_optimizers(encoder: nn.Module) -> Mapping[str, optax.GradientTransformation | None]:
    """The top-level parameters and submodules that the critic's optimizer does not train. None freezes one."""
    return encoder.make_optimizers() if hasattr(encoder, "make_optimizers") else {}


def check_variables(encoder: nn.Module, variables: Mapping[str, Any]) -> None:
    """Raises `Refusal` if the initial `variables` cannot be trained as `encoder` requests."""
    names = variables.get("params", {}).keys()
    if COLLECTIONS in names:
        raise Refusal(f"The encoder's parameter name {COLLECTIONS!r} is reserved for its state. Rename it.")
    for name in get_own_optimizers(encoder).keys() - names:
        raise make_unknown_name_error("parameter in the encoder's make_optimizers:", name, names)


def check_storable(name: str, params: Params, dtypes: Collection[str] = ("float32",)) -> None:
    """Raises `Refusal` unless `params` can be read back from a policy file, whose array names are dotted paths."""
    if not isinstance(params, Mapping):
        raise Refusal(f"{name} must be nested dictionaries of arrays, not {type(params).__name__}.")
    for key, value in params.items():
        if not isinstance(key, str) or "." in key:
            raise Refusal(f"The name {key!r} in {name} must be a string without dots. Rename it.")
        if not hasattr(value, "dtype"):
            check_storable(f"{name}.{key}", value, dtypes)
        elif str(value.dtype) not in dtypes:
            raise Refusal(f"{name}.{key} must be {' or '.join(dtypes)}, not {value.dtype}.")


def get_constant_names(encoder: nn.Module) -> set[str]:
    """The keys of a trunk that no optimizer may change: the state, and the frozen parameters."""
    return {COLLECTIONS, *(name for name, optimizer in get_own_optimizers(encoder).items() if optimizer is None)}


def pack_variables(variables: Mapping[str, Any]) -> Params:
    collections = {name: tree for name, tree in variables.items() if name not in ("params", METRICS, "intermediates")}
    return nn.unbox({**variables.get("params", {}), **({COLLECTIONS: collections} if collections else {})})


def unpack_variables(encoder: nn.Module, trunk: Params) -> dict[str, Any]:
    """State and frozen parameters get no gradient, which saves their backward pass."""
    constant_names = get_constant_names(encoder)
    params = {name: jax.lax.stop_gradient(tree) if name in constant_names else tree for name, tree in trunk.items()}
    return {**params.pop(COLLECTIONS, {}), "params": params}
