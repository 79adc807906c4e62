"""The trunks, actor, critic and SGQN's decoder. Observations are [B, T, 3, H, W] in 0..255, of any dtype."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.baseline.layers import ComputeConfig, Convolution, Linear, join_frames, upsample_2x

Activation = Callable[[Tensor], Tensor]

FRAME_COUNT = 3
FRAME_SIZE = 84
FEATURE_SIZE = 21  # The height and width of the trunk's output.
TRUNK_LAYER_COUNT = 11
PER_FRAME_LAYER_COUNT = 3
INITIAL_TEMPERATURE = 0.1


@dataclasses.dataclass(frozen=True)
class LayerWidths:
    """Layer widths. The defaults are the papers'."""

    actions: int
    frame_filters: int = 16
    filters: int = 32
    projection: int = 100
    hidden: int = 1024
    decoder: tuple[int, int, int] = (32, 128, 64)


class Trunk(nn.Module):
    """Maps observations to [B, features]. The first `per_frame_layer_count` convolutions are applied per frame."""

    def __init__(self, widths: LayerWidths, compute_config: ComputeConfig, per_frame_layer_count: int) -> None:
        super().__init__()
        self.per_frame_layer_count, self.channels_last = per_frame_layer_count, compute_config.channels_last
        self.layers = nn.ModuleList()
        input_width = 3
        for layer_index in range(TRUNK_LAYER_COUNT):
            if layer_index == per_frame_layer_count:
                input_width *= FRAME_COUNT
            output_width = widths.frame_filters if layer_index < per_frame_layer_count else widths.filters
            self.layers.append(Convolution(input_width, output_width, compute_config, stride=1 if layer_index else 2))
            input_width = output_width

    def forward(self, observation: Tensor, relu: Activation = torch.relu_) -> Tensor:
        feature_maps = (observation / 255).flatten(0, 1)
        for layer_index, layer in enumerate(self.layers):
            if layer_index:
                feature_maps = relu(feature_maps)
            if layer_index == self.per_frame_layer_count:
                feature_maps = join_frames(feature_maps, FRAME_COUNT, channels_last=self.channels_last)
            feature_maps = layer(feature_maps)
        return feature_maps.flatten(1)


class Projection(nn.Module):
    """Maps [B, features] to [B, projection] in float32."""

    def __init__(self, widths: LayerWidths, compute_config: ComputeConfig) -> None:
        super().__init__()
        self.linear = Linear(widths.filters * FEATURE_SIZE**2, widths.projection, compute_config)
        self.norm = nn.LayerNorm(widths.projection)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.linear(features).float()).tanh()


class Mlp(nn.Module):
    """Three linear layers. The last is always float32, since it computes Q values and log probabilities."""

    def __init__(self, input_width: int, hidden: int, output_width: int, compute_config: ComputeConfig) -> None:
        super().__init__()
        self.first = Linear(input_width, hidden, compute_config)
        self.second = Linear(hidden, hidden, compute_config)
        self.last = Linear(hidden, output_width, ComputeConfig())

    def forward(self, values: Tensor, relu: Activation = torch.relu_) -> Tensor:
        return self.last(relu(self.second(relu(self.first(values)))))


class Actor(nn.Module):
    """A squashed Gaussian policy on the features of the critic's trunk."""

    def __init__(self, widths: LayerWidths, compute_config: ComputeConfig) -> None:
        super().__init__()
        self.projection = Projection(widths, compute_config)
        self.head = Mlp(widths.projection, widths.hidden, 2 * widths.actions, compute_config)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the log standard deviation before squashing, each [B, A]."""
        mean, raw_log_std = self.head(self.projection(features)).chunk(2, dim=1)
        return mean, -10 + 6 * (raw_log_std.tanh() + 1)

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the [B, A] actions for standard normal `noise`, and their [B] log probabilities."""
        mean, log_std = self(features)
        action = (mean + log_std.exp() * noise).tanh()
        gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        return action, (gaussian_log_prob - ((1 - action.square()).relu() + 1e-6).log()).sum(dim=1)


class Critic(nn.Module):
    """The trunk, a projection and two Q heads."""

    def __init__(self, widths: LayerWidths, compute_config: ComputeConfig, per_frame_layer_count: int) -> None:
        super().__init__()
        self.trunk = Trunk(widths, compute_config, per_frame_layer_count)
        self.projection = Projection(widths, compute_config)
        input_width = widths.projection + widths.actions
        self.heads = nn.ModuleList(Mlp(input_width, widths.hidden, 1, compute_config) for _ in range(2))

    def embed_state_action(self, features: Tensor, action: Tensor) -> Tensor:
        """Returns [B, projection + A], the input of the heads and of SGQN's decoder."""
        return torch.cat([self.projection(features), action], dim=1)

    def compute_q_values(self, features: Tensor, action: Tensor) -> Tensor:
        """Returns [2, B], from the trunk's features."""
        embedding = self.embed_state_action(features, action)
        return torch.stack([head(embedding).squeeze(1) for head in self.heads])

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.compute_q_values(self.trunk(observation), action)


class MaskDecoder(nn.Module):
    """SGQN's decoder: the critic's [B, projection + A] embedding to float32 logits of an observation's shape."""

    def __init__(self, widths: LayerWidths, compute_config: ComputeConfig) -> None:
        super().__init__()
        self.channels_last = compute_config.channels_last
        self.linear = Linear(widths.projection + widths.actions, widths.decoder[0] * FEATURE_SIZE**2, compute_config)
        self.layers = nn.ModuleList(
            Convolution(input_width, output_width, compute_config, padding=1)
            for input_width, output_width in itertools.pairwise((*widths.decoder, 3 * FRAME_COUNT))
        )

    def forward(self, embedding: Tensor) -> Tensor:
        feature_maps = self.layers[0](self.linear(embedding).relu().unflatten(1, (-1, FEATURE_SIZE, FEATURE_SIZE)))
        for layer_index in range(1, len(self.layers)):
            # ReLU commutes with upsampling, and has a quarter of the elements before it.
            feature_maps = self.layers[layer_index](upsample_2x(feature_maps.relu_(), channels_last=self.channels_last))
        return feature_maps.float().unflatten(1, (FRAME_COUNT, 3))


class Networks(nn.Module):
    """All parameters of one agent."""

    def __init__(self, algorithm: str, widths: LayerWidths, compute_config: ComputeConfig) -> None:
        super().__init__()
        self.actor = Actor(widths, compute_config)
        self.critic = Critic(widths, compute_config, PER_FRAME_LAYER_COUNT if algorithm == "simgrl" else 0)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.decoder = MaskDecoder(widths, compute_config) if algorithm == "sgqn" else None
        self.log_alpha = nn.Parameter(torch.tensor(math.log(INITIAL_TEMPERATURE)))
