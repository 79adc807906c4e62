"""Layers with float32 parameters that compute in a chosen precision and memory layout.

The casts are those of `torch.autocast`, made explicit so that they fuse with the padding into one kernel.
"""

import dataclasses

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """The precision and memory layout of layers. The defaults are PyTorch's.

    Attributes:
        dtype: The dtype of the operands of convolutions and matrix products.
        channels_last: Whether feature maps have NHWC memory format. Their shape is NCHW either way.
        alignment: Widths are padded with zeros to a multiple of this, which tensor cores need.
    """

    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    alignment: int = 1


def _pad_zeros(values: Tensor, padding: tuple[int, ...]) -> Tensor:
    """Pads with zeros, and avoids the copy that `functional.pad` makes when `padding` is all zero."""
    return functional.pad(values, padding) if any(padding) else values


class Linear(nn.Linear):
    """An orthogonally initialized linear layer: [B, input_width] to [B, output_width]."""

    def __init__(self, input_width: int, output_width: int, compute_config: ComputeConfig) -> None:
        super().__init__(input_width, output_width)
        self.compute_dtype = compute_config.dtype
        self.input_padding = -input_width % compute_config.alignment
        self.output_padding = -output_width % compute_config.alignment

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, values: Tensor) -> Tensor:
        values = functional.linear(
            _pad_zeros(values.to(self.compute_dtype), (0, self.input_padding)),
            _pad_zeros(self.weight.to(self.compute_dtype), (0, self.input_padding, 0, self.output_padding)),
            _pad_zeros(self.bias.to(self.compute_dtype), (0, self.output_padding)),
        )
        return values[:, : self.out_features] if self.output_padding else values


class Convolution(nn.Module):
    """A delta-orthogonally initialized 3 x 3 convolution: [B, input_width, H, W] to [B, output_width, H', W']."""

    def __init__(
        self, input_width: int, output_width: int, compute_config: ComputeConfig, *, stride: int = 1, padding: int = 0
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.output_width = stride, padding, output_width
        self.compute_dtype, self.channels_last = compute_config.dtype, compute_config.channels_last
        self.input_padding = -input_width % compute_config.alignment
        self.output_padding = -output_width % compute_config.alignment
        weight = torch.zeros(output_width, input_width, 3, 3)
        weight[:, :, 1, 1] = nn.init.orthogonal_(torch.empty(output_width, input_width), gain=2**0.5)
        self.weight = nn.Parameter(self._to_memory_format(weight))
        self.bias = nn.Parameter(torch.zeros(output_width))

    def _to_memory_format(self, values: Tensor) -> Tensor:
        return values.contiguous(memory_format=torch.channels_last) if self.channels_last else values.contiguous()

    def forward(self, feature_maps: Tensor) -> Tensor:
        channel_padding = (0, 0, 0, 0, 0, self.input_padding)
        feature_maps = functional.conv2d(
            self._to_memory_format(_pad_zeros(feature_maps.to(self.compute_dtype), channel_padding)),
            self._to_memory_format(
                _pad_zeros(self.weight.to(self.compute_dtype), (*channel_padding, 0, self.output_padding))
            ),
            _pad_zeros(self.bias.to(self.compute_dtype), (0, self.output_padding)),
            self.stride,
            self.padding,
        )
        # Sliced as NHWC, so that the gradient has that memory format.
        return _from_nhwc(_to_nhwc(feature_maps)[..., : self.output_width]) if self.output_padding else feature_maps


def _to_nhwc(feature_maps: Tensor) -> Tensor:
    return feature_maps.permute(0, 2, 3, 1)


def _from_nhwc(feature_maps: Tensor) -> Tensor:
    return feature_maps.permute(0, 3, 1, 2)


def join_frames(feature_maps: Tensor, frame_count: int, *, channels_last: bool) -> Tensor:
    """Moves frames from the batch axis to the channels, preserving the layout: [B * T, C, H, W] to [B, T * C, H, W]."""
    _, channel_count, height, width = feature_maps.shape
    if not channels_last:
        return feature_maps.reshape(-1, frame_count * channel_count, height, width)
    stacks = _to_nhwc(feature_maps).reshape(-1, frame_count, height, width, channel_count)
    return _from_nhwc(stacks.permute(0, 2, 3, 1, 4).flatten(3))


def upsample_2x(feature_maps: Tensor, *, channels_last: bool) -> Tensor:
    """Nearest-neighbor upsampling: [B, C, H, W] to [B, C, 2H, 2W]."""
    if not channels_last:
        return functional.interpolate(feature_maps, scale_factor=2)
    # The gradient of a broadcast is a sum; that of `interpolate` compiles to a slower scatter.
    batch_size, channel_count, height, width = feature_maps.shape
    repeated = _to_nhwc(feature_maps)[:, :, None, :, None].expand(batch_size, height, 2, width, 2, channel_count)
    return _from_nhwc(repeated.reshape(batch_size, 2 * height, 2 * width, channel_count))
