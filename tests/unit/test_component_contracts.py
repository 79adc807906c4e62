"""Components that could lose or silently change a run's result are supported, or rejected before training."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from simgrl_jax.agents.augmentations import AugmentationWrapper, Mixture, Rotation
from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.learners.sac import Sac
from simgrl_jax.agents.parts import SamplingContext, UpdateContext
from simgrl_jax.agents.policy_model import make_policy_model
from simgrl_jax.agents.update import initialize_agent, prepare_batch, update_agent
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.distributed.hosts import SINGLE_HOST
from simgrl_jax.errors import Refusal
from simgrl_jax.replay.buffer import Batch
from simgrl_jax.training.run_spec import resolve_run_spec

FRAMES = np.random.default_rng(0).integers(0, 256, (4, 3, 24, 24, 3), np.uint8)
BATCH = Batch(FRAMES, np.zeros((4, 1)), np.ones(4), np.ones(4), FRAMES, np.zeros((4, 1, 1)), np.ones(4, int))


class LinearEncoder(nn.Module):
    layer_name: str = "linear"
    param_dtype: str = "float32"

    @nn.compact
    def __call__(self, frames):
        return nn.Dense(4, name=self.layer_name, param_dtype=self.param_dtype)(frames.mean(axis=(1, 2, 3)))


class FrozenEncoder(nn.Module):
    @nn.compact
    def __call__(self, frames):
        return nn.BatchNorm(use_running_average=True)(LinearEncoder(name="backbone")(frames))

    def make_optimizers(self):
        return {"backbone": None}


class MisspelledEncoder(LinearEncoder):
    def make_optimizer(self):
        return {"linear": None}


class WrappingEncoder(nn.Module):
    inner: nn.Module

    def __call__(self, frames):
        return self.inner(frames)


class FlagEncoder(nn.Module):
    def __call__(self, frames, train=False, deterministic=True):
        return jnp.array([[train, deterministic]] * len(frames), jnp.float32)


class SowingEncoder(nn.Module):
    depth: int = 1

    @nn.compact
    def __call__(self, frames):
        self.sow("metrics", "level", 1.0, reduce_fn=lambda old, new: new)
        return (SowingEncoder(self.depth - 1) if self.depth else LinearEncoder())(frames)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecayingSac(Sac):
    def make_critic_optimizer(self):
        return optax.adamw(0.1, weight_decay=1.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyedSac(Sac):
    def init(self, networks, critic, actor):
        return super().init(networks, critic, actor)._replace(learner=jax.random.key(0))


class HalvingTask:
    def init(self, key, networks, critic):
        return None

    def draw(self, key, context):
        return None

    def update(self, agent, step, clean):
        return agent._replace(critic=jax.tree.map(lambda leaf: leaf / 2, agent.critic)), jnp.float32(0)


class ScheduledRotation(Rotation):
    def draw(self, key, batch_size, images, update_count=0):
        return 10 * update_count


@dataclasses.dataclass(frozen=True)
class GrayPreprocessor:
    has_bare_array: bool = False

    def init(self, key, frame_size):
        return jnp.zeros(3) if self.has_bare_array else {}

    def fit(self, key, params, frames):
        return params, {}

    def apply(self, params, frames, key):
        return frames[..., :1]


def use_misspelled_encoder(algorithm, settings):
    return dataclasses.replace(algorithm, encoder=MisspelledEncoder())


def wrap_encoder(algorithm, settings):
    return dataclasses.replace(algorithm, encoder=WrappingEncoder(algorithm.encoder))


def add_unread_augmentation(algorithm, settings):
    return dataclasses.replace(algorithm, strong=Rotation(), learner=DecayingSac(**vars(algorithm.learner)))


def use_gray_frames(algorithm, settings):
    return dataclasses.replace(algorithm, preprocessor=GrayPreprocessor())


def make_config(algorithm="drq", **overrides):
    return Config(task="cartpole_swingup", preset="debug", algorithm=algorithm, eval_modes=(), **overrides)


def make_variant(algorithm="drq", learner_class=None, **components):
    settings = resolve_settings(make_config(algorithm), "debug")
    variant = dataclasses.replace(make_algorithm(settings), **components)
    if learner_class:
        variant = dataclasses.replace(variant, learner=learner_class(**vars(variant.learner)))
    return variant, make_policy_model(settings, variant, 1).networks


def run_update(algorithm, networks):
    """The agent before and after one update, and the metrics."""
    key = jax.random.key(0)
    agent = initialize_agent(algorithm, networks, *networks.initialize(key), key)
    batch, draws = prepare_batch(key, SamplingContext(algorithm, BATCH, None, None, 0), updates_actor=True)
    return agent, *update_agent(UpdateContext(algorithm, networks, batch, draws, agent, 0), updates_actor=True)


@pytest.mark.parametrize(
    "variant, message",
    [
        ({"encoder": LinearEncoder(layer_name="layer1.0")}, "'layer1.0' in encoder .* without dots"),
        ({"encoder": LinearEncoder(param_dtype="bfloat16")}, "must be float32, not bfloat16"),
        ({"preprocessor": GrayPreprocessor(has_bare_array=True)}, "must be nested dictionaries"),
        ({"learner_class": KeyedSac}, "learner is a PRNG key"),
        ({"encoder": SowingEncoder()}, "'level' is already in use"),
        ({"algorithm": "svea", "strong": None}, "Add --strong-augmentation"),
        ({"algorithm": "ear", "encoder": LinearEncoder()}, r"must return \(B, H, W, C\)"),
    ],
)
def test_invalid_component_is_rejected_while_tracing(variant, message):
    with pytest.raises(Refusal, match=message):
        jax.eval_shape(lambda: run_update(*make_variant(**variant)))


@pytest.mark.parametrize(
    "algorithm, extension, message",
    [
        ("drq", use_misspelled_encoder, "defines make_optimizer, which is never called.* make_optimizers"),
        ("madi", wrap_encoder, "its submodule inner would have no effect"),
        ("drq", add_unread_augmentation, "no loss reads"),
        ("simgrl", use_gray_frames, "shifted_overlay needs RGB frames"),
    ],
)
def test_extension_whose_component_cannot_take_effect_is_rejected(algorithm, extension, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        resolve_run_spec(make_config(algorithm, extension=extension, run_dir=tmp_path, device="cpu"), SINGLE_HOST)


def test_weight_decay_and_auxiliary_task_leave_state_and_frozen_parameters_unchanged():
    variant = make_variant(learner_class=DecayingSac, encoder=FrozenEncoder(), auxiliary=HalvingTask())
    before, after, _ = jax.jit(lambda: run_update(*variant))()
    for name in ("backbone", "collections"):
        jax.tree.map(np.testing.assert_array_equal, after.critic.trunk[name], before.critic.trunk[name])
    assert (after.critic.trunk["BatchNorm_0"]["scale"] < 0.6).all()


def test_encoder_receives_its_training_flag_under_the_usual_names():
    _, networks = make_variant(encoder=FlagEncoder())
    training_networks = dataclasses.replace(networks, training_key=jax.random.key(0))
    assert networks.encode({}, FRAMES)[0].tolist() == [0, 1]
    assert training_networks.encode({}, FRAMES)[0].tolist() == [1, 0]


def test_nested_augmentation_receives_the_update_count():
    algorithm, _ = make_variant(strong=AugmentationWrapper(Mixture((ScheduledRotation(),), ((0,),))))
    assert SamplingContext(algorithm, BATCH, None, None, 7).draw_strong(jax.random.key(0))[1] == [70]
