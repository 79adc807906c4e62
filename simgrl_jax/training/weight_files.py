"""Reads and validates a file of weights from the authors' PyTorch code, without executing code from it."""

import importlib.util
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from simgrl_jax.errors import Refusal
from simgrl_jax.networks import torch_weights
from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic
from simgrl_jax.networks.torch_weights import Arrays, select_prefix

_LAYER_PREFIXES = ("encoder.shared_cnn.layers", "encoder.projection.", "Q1.", "Q2.", "mlp.")
_EXPORT_HINT = """\
If you trust it, run these two lines of Python in the src directory of the authors' code, and import weights.npz:
import numpy, torch; agent = torch.load({path!r}, map_location="cpu", weights_only=False)
numpy.savez("weights.npz", **{{p + "." + k: v.numpy() for p in ("actor", "critic") for k, v in \
getattr(agent, p).state_dict().items()}})"""


class ConvertedWeights(NamedTuple):
    critic: Critic
    actor: Params
    sizes: dict[str, Any]  # the settings that the arrays' shapes determine


def read_weights(path: Path) -> Arrays:
    """The arrays in the file, under names such as `critic.Q1.trunk.0.weight`."""
    if not path.is_file():
        raise Refusal(f"{path} is not a file. Pass an .npz or a .pt file of weights.")
    arrays = _read_npz(path) if path.suffix.lower() == ".npz" else _read_torch(path)
    return {name.removeprefix("weights/"): array for name, array in arrays.items()}


def convert_weights(arrays: Arrays, path: Path) -> ConvertedWeights:
    """Converts the result of `read_weights(path)`. Raises `Refusal` unless it is one agent of the authors' code."""
    critic, actor = (
        {name: array.astype(np.float32) for name, array in select_prefix(arrays, prefix).items()}
        for prefix in ("critic.", "actor.")
    )
    if not critic or not actor:
        contents = f"Its first name is {next(iter(arrays))}." if arrays else "It contains no named arrays."
        raise Refusal(f"{path} must contain both state_dicts, with the prefixes 'actor.' and 'critic.'. {contents}")
    for network, weights in (("critic", critic), ("actor", actor)):
        for name, array in weights.items():
            if not name.startswith(_LAYER_PREFIXES):
                raise Refusal(f"{path} contains {network}.{name}, but the supported networks have no such layer.")
            if not np.isfinite(array).all():
                raise Refusal(f"{network}.{name} in {path} contains NaN or infinite values.")
            if "shared_cnn" in name and name in critic and not np.array_equal(array, critic[name]):
                raise Refusal(f"The actor and the critic in {path} differ in {name}, so they are not one agent's.")
    try:
        sizes = torch_weights.infer_sizes(critic)
        return ConvertedWeights(
            torch_weights.convert_critic(critic), torch_weights.convert_actor(actor, sizes["filters"]), sizes
        )
    except (KeyError, IndexError, ValueError) as error:
        raise Refusal(
            f"{path} lacks a layer of the authors' networks, or a layer has an invalid shape: {error!r}"
        ) from None


def _read_npz(path: Path) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise _make_pickle_error(path, "is corrupt, or contains pickled objects instead of arrays") from None


def _read_torch(path: Path) -> Arrays:
    if importlib.util.find_spec("torch") is None:
        raise _make_pickle_error(
            path,
            "is not an .npz. A tensor-only .pt requires the torch extra (pip install '.[torch]' in the checkout), and "
            "the authors' code saves a pickled agent",
        )
    import torch

    try:
        with path.open("rb") as file:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise _make_pickle_error(path, "holds a pickled agent, or other objects that are not tensors") from None
    except Exception as error:  # PyTorch raises many exception types for a corrupt file.
        raise Refusal(f"{path} is corrupt, or is not a PyTorch file: {error!r}") from None
    leaves = traverse_util.flatten_dict(loaded) if isinstance(loaded, dict) else {}
    return {
        ".".join(map(str, key)): leaf.detach().float().numpy() for key, leaf in leaves.items() if torch.is_tensor(leaf)
    }


def _make_pickle_error(path: Path, cause: str) -> Refusal:
    hint = _EXPORT_HINT.format(path=str(path.absolute()))
    return Refusal(f"{path} {cause}. A pickled agent is never loaded, because that would execute its code.\n{hint}")
