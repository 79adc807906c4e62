"""Handles inputs of lower rank than a batch of stacks: a single image, and the ambiguous rank-4 array."""

import functools
import inspect
from collections.abc import Callable
from typing import NoReturn

import chex
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from simgrl_jax.augment.validation import MAX_CHANNELS, check_stack_layout

# A first axis of one of these lengths is a frame axis: 1 is unambiguous, and 3 is the benchmark's frame count.
UNBATCHED_FRAME_COUNTS = (1, 3)


def accept_single_image[**P](function: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
    """Makes `function` accept `(height, width, channel)` as `frames`, and treat it as a stack of one frame."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        bound = signature.bind(*args, **kwargs)
        frames = jnp.asarray(bound.arguments["frames"])
        is_single_image = frames.ndim == 3 and frames.shape[-1] <= MAX_CHANNELS
        bound.arguments["frames"] = frames[None] if is_single_image else frames
        result = function(*bound.args, **bound.kwargs)
        return result[0] if is_single_image else result

    return wrapper


def check_unambiguous_stacks(frames: chex.Array) -> jax.Array:
    """Like `check_stack_layout`, but also rejects a possible batch of images, for functions that sample per stack."""
    frames = check_stack_layout(frames)
    if frames.ndim == 4 and len(frames) not in UNBATCHED_FRAME_COUNTS:
        return _require_vmap.bind(frames)
    return frames


def _raise_ambiguous_layout(shape: tuple[int, ...]) -> NoReturn:
    raise ValueError(
        f"frames of shape {shape} could be a batch of images or one stack. The expected layout is (batch, frame, "
        "height, width, channel): pass frames[:, None] to augment each image independently, or frames[None] to "
        "augment all with the same parameters."
    )


# `vmap` supplies the missing batch axis, but that is not known while `vmap(jit(f))` traces `f`. So the check is an
# identity primitive that `vmap` removes, and that raises if it is executed or lowered.
_require_vmap = Primitive("require_vmap")
_require_vmap.def_abstract_eval(lambda frames: frames)
_require_vmap.def_impl(lambda frames: _raise_ambiguous_layout(frames.shape))
mlir.register_lowering(_require_vmap, lambda context, _: _raise_ambiguous_layout(context.avals_in[0].shape))
batching.primitive_batchers[_require_vmap] = lambda arrays, axes: (arrays[0], axes[0])
ad.primitive_jvps[_require_vmap] = lambda primals, tangents: (_require_vmap.bind(*primals), tangents[0])
