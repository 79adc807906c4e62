"""The authors' PyTorch weights as this package's parameters.

There, a linear layer is (out, in), a convolution (out, in, height, width), and a feature map flattens channel first.
"""

import re
from typing import Any

import numpy as np

from simgrl_jax.networks.encoder_variables import Params
from simgrl_jax.networks.networks import Critic

Arrays = dict[str, np.ndarray]
Layers = list[tuple[np.ndarray, np.ndarray]]


def select_prefix(arrays: Arrays, prefix: str) -> Arrays:
    return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}


def get_numbered_layers(arrays: Arrays, prefix: str) -> Layers:
    """The (weight, bias) pairs under `prefix`, in the order of their indices."""
    indices = sorted(
        int(match[1]) for key in select_prefix(arrays, prefix) if (match := re.fullmatch(r"(\d+)\.weight", key))
    )
    return [(arrays[f"{prefix}{index}.weight"], arrays[f"{prefix}{index}.bias"]) for index in indices]


def get_trunk_layers(critic: Arrays) -> tuple[Layers, Layers]:
    """The per-frame convolutions, of which an image trunk has none, and the convolutions of the stacked frames."""
    first, second = (get_numbered_layers(critic, f"encoder.shared_cnn.{name}.") for name in ("layers", "layers2"))
    return (first, second) if second else ([], first)


def convert_convolutions(layers: Layers) -> Params:
    params: Arrays = {}
    for index, (weight, bias) in enumerate(layers):
        params |= {f"kernel{index}": weight.transpose(2, 3, 1, 0), f"bias{index}": bias}
    return params


def move_channels_last(array: np.ndarray, channels: int) -> np.ndarray:
    """Reorders a last axis that is a flattened (channel, height, width)."""
    return array.reshape(*array.shape[:-1], channels, -1).swapaxes(-1, -2).reshape(array.shape)


def convert_projection(arrays: Arrays, channels: int) -> Params:
    (weight, bias), (scale, offset) = get_numbered_layers(arrays, "encoder.projection.projection.")
    return {
        "linear": {"kernel": move_channels_last(weight, channels).T, "bias": bias},
        "norm": {"scale": scale, "bias": offset},
    }


def convert_perceptron(layers: Layers) -> Params:
    return {f"linear{index}": {"kernel": weight.T, "bias": bias} for index, (weight, bias) in enumerate(layers)}


def convert_critic(arrays: Arrays) -> Critic:
    """From the `state_dict` of a critic or its target."""
    per_frame, stacked = get_trunk_layers(arrays)
    first, second = (convert_perceptron(get_numbered_layers(arrays, f"{head}.trunk.")) for head in ("Q1", "Q2"))
    twins = {name: {key: np.stack([first[name][key], second[name][key]]) for key in first[name]} for name in first}
    return Critic(
        convert_convolutions(per_frame + stacked), convert_projection(arrays, len(stacked[-1][1])), {"twins": twins}
    )


def convert_actor(arrays: Arrays, channels: int) -> Params:
    """From the `state_dict` of an actor, whose trunk is the critic's and has `channels` outputs."""
    return {
        "projection": convert_projection(arrays, channels),
        "perceptron": convert_perceptron(get_numbered_layers(arrays, "mlp.")),
    }


def infer_sizes(critic: Arrays) -> dict[str, Any]:
    """The settings that the shapes in a critic's `state_dict` determine."""
    per_frame, stacked = get_trunk_layers(critic)
    channels = len(per_frame[-1][1]) if per_frame else 3
    return {
        "frames": stacked[0][0].shape[1] // channels,
        "layers": len(per_frame) + len(stacked),
        "filters": len(stacked[0][1]),
        "projection": len(critic["encoder.projection.projection.0.bias"]),
        "hidden": len(critic["Q1.trunk.0.bias"]),
    } | ({"frame_layers": len(per_frame), "frame_filters": channels} if per_frame else {})
