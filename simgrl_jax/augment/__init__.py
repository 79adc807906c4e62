"""Image augmentations for frame stacks, as pure JAX functions.

`frames` is `(..., frame, height, width, channel)`, oldest frame first, and `images` is
`(..., height, width, channel)`. Each is uint8 in 0..255 or floating point in 0..1. A result has the dtype of
`frames`; uint8 rounds to nearest. Functions that depend on the value range validate it, under `jit` too.

Each random function samples parameters per stack and passes them to a deterministic function. A per-stack argument has
the batch axes of `frames`, or broadcasts to them. A batch of images needs a frame axis: `batch[:, None]`.
"""

from simgrl_jax.augment.choices import choice, random_choice
from simgrl_jax.augment.filters import convolution, random_convolution
from simgrl_jax.augment.geometry import center_crop, crop, random_crop, random_shift, shift
from simgrl_jax.augment.jitter import color_jitter, random_color_jitter
from simgrl_jax.augment.overlays import overlay, shifted_overlay, shifted_random_overlay
from simgrl_jax.augment.pixels import join_frames, split_frames, to_float
from simgrl_jax.augment.procedural import procedural_images
from simgrl_jax.augment.ranges import skip_range_checks
from simgrl_jax.augment.rotation import random_rotation, rotate
from simgrl_jax.augment.squares import boxes, random_boxes

__all__ = [
    "boxes",
    "center_crop",
    "choice",
    "color_jitter",
    "convolution",
    "crop",
    "join_frames",
    "overlay",
    "procedural_images",
    "random_boxes",
    "random_choice",
    "random_color_jitter",
    "random_convolution",
    "random_crop",
    "random_rotation",
    "random_shift",
    "rotate",
    "shift",
    "shifted_overlay",
    "shifted_random_overlay",
    "skip_range_checks",
    "split_frames",
    "to_float",
]
