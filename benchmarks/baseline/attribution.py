"""Guided backpropagation of Q to the pixels, and SGQN's mask of it (Bertoin et al., 2022)."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.baseline.networks import Critic

QUANTILE = 0.95


class _GuidedReLU(torch.autograd.Function):
    """A ReLU that backpropagates only positive gradients."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        result = values.relu()
        context.save_for_backward(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        (result,) = context.saved_tensors
        return torch.ops.aten.threshold_backward(gradients[0].relu(), result, 0)


def _apply_guided_relu(values: Tensor) -> Tensor:
    return _GuidedReLU.apply(values)


def compute_guided_q(critic: Critic, observation: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sum of the first head's Q, whose gradient is the attribution, and the trunk's features."""
    features = critic.trunk(observation, _apply_guided_relu)
    return critic.heads[0](critic.embed_state_action(features, action), _apply_guided_relu).sum(), features.detach()


def compute_attribution_mask(attribution: Tensor) -> Tensor:
    """Selects the pixels at or above their frame's `QUANTILE`: [B, T, 3, H, W] to boolean [B, T, 1, H, W]."""
    magnitude = attribution.abs().amax(dim=2, keepdim=True)
    pixels = magnitude.flatten(2)
    # No pixel lies between the interpolated quantile and the next order statistic, and `kthvalue` avoids a sort.
    rank = math.ceil(QUANTILE * (pixels.shape[2] - 1)) + 1
    return magnitude >= pixels.kthvalue(rank, dim=2).values[:, :, None, None, None]
