"""`simgrl_jax.augment` as components of an algorithm."""

import dataclasses
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp

from simgrl_jax import augment
from simgrl_jax.agents.parts import RandomParams, StrongAugmentation, draw_augmentation
from simgrl_jax.augment.jitter import Jitter, sample_jitter
from simgrl_jax.augment.squares import Squares, sample_squares


@dataclasses.dataclass(frozen=True)
class Identity:
    margin: int = 0

    def __call__(self, key: jax.Array, frames: jax.Array) -> jax.Array:
        return frames


@dataclasses.dataclass(frozen=True)
class Shift:
    pad: int
    margin: int = 0

    def __call__(self, key: jax.Array, frames: jax.Array) -> jax.Array:
        return augment.random_shift(key, frames, self.pad)


@dataclasses.dataclass(frozen=True)
class Crop:
    margin: int

    def __call__(self, key: jax.Array, frames: jax.Array) -> jax.Array:
        return augment.random_crop(key, frames, frames.shape[-2] - self.margin)


@dataclasses.dataclass(frozen=True)
class Overlay:
    """A blend with an image that moves by up to `max_shift` pixels per frame."""

    alpha: float
    max_shift: int = 0
    spread: float = 0.0  # each sample's blend weight is uniform in `alpha` +- `spread`

    def image_size(self, frames: int, frame_size: int) -> int:
        return frame_size + 2 * frames * self.max_shift

    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> tuple[jax.Array, ...]:
        assert images is not None
        image_key, velocity_key = jax.random.split(key)
        velocity = jax.random.randint(velocity_key, (batch_size, 2), -self.max_shift, self.max_shift + 1)
        params = images[jax.random.randint(image_key, (batch_size,), 0, len(images))], velocity
        if not self.spread:
            return params
        offsets = self.spread * jax.random.uniform(jax.random.fold_in(key, 2), (batch_size,), minval=-1)
        return *params, (self.alpha + offsets).clip(0, 1)

    def apply(self, params: tuple[jax.Array, ...], frames: jax.Array) -> jax.Array:
        return augment.shifted_overlay(frames, params[0], params[1], params[2] if self.spread else self.alpha)


class ImageFreeAugmentation:
    def image_size(self, frames: int, frame_size: int) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class RandomConvolution(ImageFreeAugmentation):
    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> jax.Array:
        return jax.random.normal(key, (batch_size, 3, 3, 3, 3))

    def apply(self, params: jax.Array, frames: jax.Array) -> jax.Array:
        return augment.convolution(frames, params)


@dataclasses.dataclass(frozen=True)
class Rotation(ImageFreeAugmentation):
    """The batch shares one angle, as in SADA."""

    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> jax.Array:
        return jax.random.uniform(key, minval=-180, maxval=180)

    def apply(self, params: jax.Array, frames: jax.Array) -> jax.Array:
        return _prevent_fusion(augment.rotate(frames, params))


@dataclasses.dataclass(frozen=True)
class StrongShift(ImageFreeAugmentation):
    pad: int

    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> jax.Array:
        return jax.random.randint(key, (batch_size, 2), -self.pad, self.pad + 1)

    def apply(self, params: jax.Array, frames: jax.Array) -> jax.Array:
        return augment.shift(frames, params)


@dataclasses.dataclass(frozen=True)
class ColorJitter(ImageFreeAugmentation):
    strength: float

    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> Jitter:
        return sample_jitter(key, (batch_size,), self.strength)

    def apply(self, params: Jitter, frames: jax.Array) -> jax.Array:
        return _prevent_fusion(augment.color_jitter(frames, *params))


@dataclasses.dataclass(frozen=True)
class Boxes(ImageFreeAugmentation):
    frames: int
    frame_size: int
    count: int
    spread: float

    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> Squares:
        shape = batch_size, self.frames, self.frame_size, self.frame_size, 3
        return sample_squares(key, shape, self.count, self.spread)

    def apply(self, params: Squares, frames: jax.Array) -> jax.Array:
        return _prevent_fusion(augment.boxes(frames, *params))


@dataclasses.dataclass(frozen=True)
class BoxesOrJitter(ImageFreeAugmentation):
    """EAR's augmentation. The even rows of a batch all get boxes or all get one jitter, as do the odd rows."""

    boxes: Boxes
    jitter: ColorJitter

    def draw(self, key: jax.Array, batch_size: int, images: jax.Array | None) -> tuple[jax.Array, Squares, Jitter]:
        choice_key, boxes_key, jitter_key = jax.random.split(key, 3)
        pairs = jax.random.randint(choice_key, (2,), 0, 2), self.jitter.draw(jitter_key, 2, None)
        chosen, jitter = jax.tree.map(lambda pair: pair[jnp.arange(batch_size) % 2], pairs)
        return chosen, self.boxes.draw(boxes_key, batch_size, None), jitter

    def apply(self, params: tuple[jax.Array, Squares, Jitter], frames: jax.Array) -> jax.Array:
        chosen, squares, jitter = params
        transforms = partial(self.boxes.apply, squares), partial(self.jitter.apply, jitter)
        return _prevent_fusion(augment.choice(frames, transforms, chosen))


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Each sample selects one of `choices` uniformly, and passes through the `stages` with those indices, in order."""

    stages: tuple[StrongAugmentation, ...]
    choices: tuple[tuple[int, ...], ...]

    def image_size(self, frames: int, frame_size: int) -> int | None:
        return get_max_image_size(self.stages, frames, frame_size)

    def draw(
        self, key: jax.Array, batch_size: int, images: jax.Array | None, update_count: jax.Array | None = None
    ) -> tuple[jax.Array, list[RandomParams]]:
        choice_key, *keys = jax.random.split(key, 1 + len(self.stages))
        stage_params = [
            draw_augmentation(stage, key, batch_size, images, update_count)
            for stage, key in zip(self.stages, keys, strict=True)
        ]
        return jax.random.randint(choice_key, (batch_size,), 0, len(self.choices)), stage_params

    def apply(self, params: tuple[jax.Array, list[RandomParams]], frames: jax.Array) -> jax.Array:
        chosen, stage_params = params
        for index, stage in enumerate(self.stages):
            is_applied = jnp.array([index in choice for choice in self.choices], jnp.int32)[chosen]
            frames = _prevent_fusion(
                augment.choice(frames, [jnp.asarray, partial(stage.apply, stage_params[index])], is_applied)
            )
        return frames


@dataclasses.dataclass(frozen=True)
class AugmentationWrapper:
    """Delegates to `inner`, except in the methods that a subclass overrides."""

    inner: StrongAugmentation

    def image_size(self, frames: int, frame_size: int) -> int | None:
        return self.inner.image_size(frames, frame_size)

    def draw(
        self, key: jax.Array, batch_size: int, images: jax.Array | None, update_count: jax.Array | None = None
    ) -> RandomParams:
        return draw_augmentation(self.inner, key, batch_size, images, update_count)

    def apply(self, params: RandomParams, frames: jax.Array) -> jax.Array:
        return self.inner.apply(params, frames)


def get_max_image_size(augmentations: Iterable[StrongAugmentation], frames: int, frame_size: int) -> int | None:
    """The overlay image size that suffices for all `augmentations`, if any needs images."""
    return max(filter(None, (each.image_size(frames, frame_size) for each in augmentations)), default=None)


def _prevent_fusion(frames: jax.Array) -> jax.Array:
    """Prevents XLA from fusing an augmentation into a later gather or transpose, which would recompute it."""
    return jax.lax.optimization_barrier(frames)
