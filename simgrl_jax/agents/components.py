"""Builds the components that settings select. Every built-in algorithm starts from `make_default_algorithm`."""

import dataclasses

from simgrl_jax.agents.actor_losses import EarActorLoss, SacActorLoss, SadaActorLoss
from simgrl_jax.agents.augmentations import (
    Boxes,
    BoxesOrJitter,
    ColorJitter,
    Mixture,
    Overlay,
    RandomConvolution,
    Rotation,
    Shift,
    StrongShift,
)
from simgrl_jax.agents.learners.sac import Sac
from simgrl_jax.agents.losses import Plain, SveaCriticLoss
from simgrl_jax.agents.parts import ActorLoss, Algorithm, StrongAugmentation
from simgrl_jax.config.groups import EnvironmentSettings, NetworkSettings
from simgrl_jax.config.settings import Settings
from simgrl_jax.networks.trunk import Trunk

_ACTOR_LOSSES: dict[str, ActorLoss] = {"plain": SacActorLoss(), "sada": SadaActorLoss(), "ear": EarActorLoss()}


def make_default_algorithm(settings: Settings) -> Algorithm:
    """SAC with random shifts and `settings.components`. A strong augmentation implies SVEA's loss."""
    choices = settings.components
    strong = make_strong_augmentation(choices.strong_augmentation, settings) if choices.strong_augmentation else None
    return Algorithm(
        encoder=make_trunk(settings, stacks_features=choices.trunk == "feature"),
        learner=make_sac(settings),
        weak=Shift(settings.shift),
        critic_loss=SveaCriticLoss(settings.clean_weight) if strong else Plain(),
        actor_loss=_ACTOR_LOSSES[choices.actor_loss],
        strong=strong,
    )


def make_trunk(settings: NetworkSettings, *, stacks_features: bool, trunk_class: type[Trunk] = Trunk) -> Trunk:
    frame_layers = settings.frame_layers if stacks_features else 0
    return trunk_class(
        filters=(settings.frame_filters,) * frame_layers + (settings.filters,) * (settings.layers - frame_layers),
        frame_layers=frame_layers,
        first_kernel=settings.first_kernel,
        strides=(settings.first_stride, settings.second_stride, *[1] * settings.layers)[: settings.layers],
        color_gain=settings.color_gain,
        blue_gain=settings.blue_gain,
    )


def make_sac(settings: Settings, learner_class: type[Sac] = Sac) -> Sac:
    return learner_class(
        critic_learning_rate=settings.critic_learning_rate,
        actor_learning_rate=settings.actor_learning_rate,
        head_target_rate=settings.head_target_rate,
        projection_target_rate=settings.trunk_target_rate,
        encoder_target_rate=settings.trunk_target_rate,
        actor_interval=2,
        shared_projection=settings.shared_projection,
        temperature_learning_rate=settings.temperature_learning_rate,
        initial_temperature=settings.initial_temperature,
    )


def make_strong_augmentation(name: str, settings: Settings) -> StrongAugmentation:
    overlay, ear_mix = Overlay(settings.overlay_alpha, spread=settings.overlay_alpha_spread), make_ear_mix(settings)
    sada_stages = RandomConvolution(), overlay, Rotation(), StrongShift(round(_scale_length(16, settings)))
    augmentations: dict[str, StrongAugmentation] = {
        "overlay": overlay,
        "shifted_overlay": dataclasses.replace(overlay, max_shift=settings.overlay_shift),
        "convolution": RandomConvolution(),
        "rotation": Rotation(),
        "color_jitter": ear_mix.jitter,
        "boxes": ear_mix.boxes,
        # Convolution, overlay or both; or rotation, shift or both.
        "sada_mix": Mixture(sada_stages, choices=((0,), (1,), (0, 1), (2,), (3,), (2, 3))),
        "ear_mix": ear_mix,
    }
    return augmentations[name]


def make_ear_mix(settings: EnvironmentSettings, strength: float = 1.0) -> BoxesOrJitter:
    boxes = Boxes(settings.frames, settings.frame_size, round(50 * strength), _scale_length(2 * strength, settings))
    return BoxesOrJitter(boxes, ColorJitter(strength))


def _scale_length(pixels: float, settings: EnvironmentSettings) -> float:
    """Scales a length that a paper gives for frames of 84 pixels to `settings.frame_size`."""
    return pixels * settings.frame_size / 84
