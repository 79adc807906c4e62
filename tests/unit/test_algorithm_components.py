"""The components that settings select, and those components in isolation."""

import dataclasses
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from updates import jit_unoptimized, make_settings

from simgrl_jax.agents import soda
from simgrl_jax.agents.actor_losses import EarActorLoss, SacActorLoss, SadaActorLoss
from simgrl_jax.agents.algorithms import cg2a, drqv2, ear, madi, sgqn, tlda
from simgrl_jax.agents.attribution import compute_quantile_mask
from simgrl_jax.agents.augmentations import (
    Boxes,
    BoxesOrJitter,
    ColorJitter,
    Crop,
    Identity,
    Mixture,
    Overlay,
    RandomConvolution,
    Rotation,
    Shift,
    StrongShift,
)
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.learners.sac import Sac, sample_tanh_normal
from simgrl_jax.agents.losses import Plain, SveaCriticLoss
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.config.settings import FIELDS
from simgrl_jax.networks.trunk import Trunk

IMAGE_TRUNK = Trunk(filters=(32,) * 11, frame_layers=0, first_kernel=3, strides=(2,) + (1,) * 10)
FEATURE_TRUNK = IMAGE_TRUNK.clone(filters=(16,) * 3 + (32,) * 8, frame_layers=3)
SAC_LEARNER = Sac(
    critic_learning_rate=1e-3,
    actor_learning_rate=1e-3,
    head_target_rate=0.01,
    projection_target_rate=0.05,
    encoder_target_rate=0.05,
    actor_interval=2,
    temperature_learning_rate=1e-4,
    initial_temperature=0.1,
)
DDPG_LEARNER = drqv2.Ddpg(
    critic_learning_rate=1e-4,
    actor_learning_rate=1e-4,
    head_target_rate=0.01,
    projection_target_rate=0.01,
    encoder_target_rate=None,
    initial_noise=1.0,
    final_noise=0.1,
    decay_updates=50_000,
    noise_clip=0.3,
)
DRQ = Algorithm(encoder=IMAGE_TRUNK, learner=SAC_LEARNER, weak=Shift(4), critic_loss=Plain(), actor_loss=SacActorLoss())
SVEA = {"critic_loss": SveaCriticLoss(0.5), "strong": Overlay(0.5)}
EAR_LOSS = ear.EarCriticLoss(BoxesOrJitter(Boxes(3, 84, 10, 0.4), ColorJitter(0.2)))
SADA_STAGES = RandomConvolution(), Overlay(0.5), Rotation(), StrongShift(16)
DIFFERENCES_FROM_DRQ = {
    "sac": {"weak": Identity()},
    "rad": {"weak": Crop(16)},
    "drq": {},
    "drqv2": {"encoder": drqv2.CenteredTrunk((32,) * 4, 0, 3, (2, 1, 1, 1)), "learner": DDPG_LEARNER},
    "svea": SVEA,
    "madi": SVEA | {"encoder": madi.MaskedEncoder(IMAGE_TRUNK, madi.Masker(32, 1), 1e-3)},
    "simgrl": SVEA | {"encoder": FEATURE_TRUNK, "strong": Overlay(0.5, 6)},
    "simgrl_f": SVEA | {"encoder": FEATURE_TRUNK},
    "simgrl_s": SVEA | {"strong": Overlay(0.5, 6)},
    "sgqn": SVEA | {"critic_loss": sgqn.SgqnCriticLoss(0.95), "auxiliary": sgqn.MaskPrediction(0.95, 3e-4)},
    "soda": {"weak": Crop(16), "strong": Overlay(0.5), "auxiliary": soda.LatentConsistency(3e-4, 0.005)},
    "tlda": SVEA | {"critic_loss": tlda.TldaCriticLoss(0.5, grid=12)},
    "cg2a": {"critic_loss": cg2a.Cg2aCriticLoss(), "strong": cg2a.WithAdditionalViews(Overlay(0.5))},
    "sada": {
        "critic_loss": SveaCriticLoss(0.5, 0.5),
        "actor_loss": SadaActorLoss(),
        "strong": Mixture(SADA_STAGES, ((0,), (1,), (0, 1), (2,), (3,), (2, 3))),
    },
    "ear": {
        "learner": ear.EarLearner(**vars(SAC_LEARNER)),
        "weak": Crop(16),
        "critic_loss": EAR_LOSS,
        "actor_loss": EarActorLoss(),
        "strong": BoxesOrJitter(Boxes(3, 84, 50, 2), ColorJitter(1)),
        "auxiliary": ear.Factorization(EAR_LOSS, 3e-4),
    },
}


def make_strong_augmentation(**overrides):
    return make_algorithm(make_settings(**overrides)).strong


@pytest.mark.parametrize("name", DIFFERENCES_FROM_DRQ)
def test_algorithm_has_the_components_of_its_paper(name):
    expected = dataclasses.replace(DRQ, **DIFFERENCES_FROM_DRQ[name])
    assert make_algorithm(make_settings("paper", algorithm=name)) == expected


@pytest.mark.parametrize(
    ("overrides", "equivalent"),
    [
        ({"algorithm": "svea", "trunk": "feature", "strong_augmentation": "shifted_overlay"}, {"algorithm": "simgrl"}),
        ({"algorithm": "drq", "strong_augmentation": "overlay"}, {"algorithm": "svea"}),
        ({"algorithm": "svea", "strong_augmentation": "convolution"}, {"svea_augmentation": "convolution"}),
    ],
)
def test_component_settings_reproduce_built_in_algorithms(overrides, equivalent):
    expected = make_algorithm(make_settings(**{"algorithm": "svea"} | equivalent))
    assert make_algorithm(make_settings(**overrides)) == expected


def test_log_probability_equals_density_of_tanh_normal():
    mean, log_std, noise = np.random.default_rng(0).normal(0, 0.5, (3, 6, 2))
    action, log_probability = sample_tanh_normal(mean, log_std, noise)
    pre_tanh = np.arctanh(np.float64(action))
    expected = (stats.norm.logpdf(pre_tanh, mean, np.exp(log_std)) + 2 * np.log(np.cosh(pre_tanh))).sum(1)
    np.testing.assert_allclose(log_probability, expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("quantile", [0, 0.5, 0.95, 1])
def test_quantile_mask_equals_numpy_including_ties(quantile, dtype):
    rng = np.random.default_rng(0)
    magnitude = (rng.lognormal(0, 8, (4, 3, 7, 3)) * rng.integers(0, 2, (4, 3, 7, 3))).astype(dtype)
    exact = magnitude.astype(np.float64)
    expected = exact >= np.quantile(exact, quantile, axis=(-2, -1), keepdims=True)
    np.testing.assert_array_equal(jax.jit(compute_quantile_mask, static_argnums=1)(magnitude, quantile), expected)


@pytest.mark.parametrize("name", typing.get_args(FIELDS["strong_augmentation"].type)[1:])
def test_strong_augmentation_parameters_are_per_sample_or_scalar(name):
    """Microbatching and EAR's row swap both index the first axis."""
    strong, frames = make_strong_augmentation(strong_augmentation=name), np.zeros((6, 3, 24, 24, 3), np.float32)
    params = jax.eval_shape(lambda images: strong.draw(jax.random.key(0), 6, images), np.zeros((5, 30, 30, 3), "u1"))
    assert {leaf.shape[:1] for leaf in jax.tree.leaves(params)} <= {(), (6,)}
    assert jax.eval_shape(strong.apply, params, frames).shape == frames.shape


def test_overlay_spread_samples_uniform_alpha_per_sample():
    overlay = Overlay(0.55, spread=0.25)
    blend = jit_unoptimized(lambda black, white: overlay.apply(overlay.draw(jax.random.key(0), 4000, white), black))
    alphas = np.asarray(blend(np.zeros((4000, 2, 1, 1, 3)), np.ones((1, 1, 1, 3)))).reshape(4000, -1)
    assert (alphas == alphas[:, :1]).all()
    np.testing.assert_allclose(np.sort(alphas[:, 0]), np.linspace(0.3, 0.8, 4000), atol=0.02)


def test_sada_mix_applies_one_of_six_transforms_per_sample():
    mixture, rng = make_strong_augmentation(algorithm="sada"), np.random.default_rng(0)
    frames, images = rng.random((60, 1, 24, 24, 3), np.float32), rng.integers(0, 256, (16, 24, 24, 3), np.uint8)

    def compute_views(frames, images):
        choices, stage_params = mixture.draw(jax.random.key(0), len(frames), images)
        convolve, overlay, rotate, shift = (
            lambda x, index=index: mixture.stages[index].apply(stage_params[index], x) for index in range(4)
        )
        convolved, rotated = convolve(frames), rotate(frames)
        candidates = convolved, overlay(frames), overlay(convolved), rotated, shift(frames), shift(rotated)
        return mixture.apply((choices, stage_params), frames), choices, candidates

    actual, choices, candidates = jax.device_get(jit_unoptimized(compute_views)(frames, images))
    assert set(choices) == set(range(6))
    np.testing.assert_allclose(actual, np.array(candidates)[choices, np.arange(60)], atol=1e-6)


def test_ear_mix_applies_boxes_or_one_jitter_per_row_parity():
    strong = make_strong_augmentation(algorithm="ear")
    frames = np.broadcast_to(np.float32([0.2, 0.3, 0.4]), (6, 3, 24, 24, 3))
    sample_view = jit_unoptimized(lambda seed, frames: strong.apply(strong.draw(jax.random.key(seed), 6, None), frames))
    # [seed, pair, parity, pixel, channel]
    views = np.array([sample_view(seed, frames) for seed in range(24)]).reshape(24, 3, 2, -1, 3)
    is_jittered = (views == views[:, :, :, :1]).all(axis=(3, 4))  # Jitter keeps a uniform color uniform.
    assert (is_jittered == is_jittered[:, :1]).all() and len({tuple(pair) for pair in is_jittered[:, 0]}) == 4
    np.testing.assert_array_equal((views == views[:, :1]).all(axis=(1, 3, 4)), is_jittered[:, 0])
