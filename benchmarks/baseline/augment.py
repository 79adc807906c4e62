"""Augmentations with explicit parameters. Frames are [B, T, 3, H, W] and images [B, 3, H', W'], in 0..255."""

import torch
from torch import Tensor

MAX_SHIFT = 4
MAX_OVERLAY_VELOCITY = 6


def _gather_windows(images: Tensor, corners: Tensor, height: int, width: int) -> Tensor:
    """Gathers [B, T, 3, height, width] from `images` at `corners`, [B, T or 1, 2], with edge padding."""
    batch_size, frame_count, channel_count, full_height, full_width = images.shape
    rows = (corners[..., :1] + torch.arange(height, device=images.device)).clamp(0, full_height - 1)
    columns = (corners[..., 1:] + torch.arange(width, device=images.device)).clamp(0, full_width - 1)
    row_slices = images.gather(
        3, rows[:, :, None, :, None].expand(batch_size, frame_count, channel_count, height, full_width)
    )
    return row_slices.gather(
        4, columns[:, :, None, None, :].expand(batch_size, frame_count, channel_count, height, width)
    )


def shift(frames: Tensor, offset: Tensor) -> Tensor:
    """Translates each stack by `offset`, [B, 2] rows and columns. The result has the dtype of `frames`."""
    return _gather_windows(frames, offset[:, None], frames.shape[3], frames.shape[4])


def shifted_overlay(frames: Tensor, images: Tensor, velocity: Tensor) -> Tensor:
    """Blends in a window that starts at the image's center and moves by [B, 2] `velocity` per frame, in float32."""
    _, frame_count, _, height, width = frames.shape
    margin = (images.shape[3] - width) // 2
    corners = margin + torch.arange(frame_count, device=frames.device)[:, None] * velocity[:, None]
    windows = _gather_windows(images[:, None].expand(-1, frame_count, -1, -1, -1), corners, height, width)
    return 0.5 * (frames.float() + windows)


def overlay(frames: Tensor, images: Tensor) -> Tensor:
    """Blends the image's center window into every frame, in float32."""
    height, width = frames.shape[3:]
    margin = (images.shape[3] - width) // 2
    return 0.5 * (frames.float() + images[:, None, :, margin : margin + height, margin : margin + width])
