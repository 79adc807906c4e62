"""Compares the losses and gradients of SADA, SODA, TLDA, CG2A and EAR with direct implementations of their definitions.

Those share only the parameters, the random values and the augmentations with the library. `test_augment.py` checks the
augmentations.
"""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from updates import (
    assert_trees_close,
    flatten_tree,
    get_compiled_functions,
    get_gradients,
    get_update_inputs,
    jit_unoptimized,
    run_one_update,
    sample_batch_and_draws,
)

from simgrl_jax import augment
from simgrl_jax.agents.algorithms import cg2a, tlda
from simgrl_jax.networks.separator import sample_dropout_masks

relu = jax.nn.relu


def compute_mse(first, second):
    return jnp.mean((first - second) ** 2)


def apply_linear(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def convolve(x, kernel, stride=1, padding="VALID"):
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, ("NHWC", "HWIO", "NHWC"))


def apply_norm(layer, x, axes):
    centered = x - x.mean(axes, keepdims=True)
    return centered / jnp.sqrt((centered**2).mean(axes, keepdims=True) + 1e-5) * layer["scale"] + layer["bias"]


def normalize_rows(x, min_norm):
    return x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), min_norm)


def encode_frames(trunk, frames):
    x = jnp.concatenate([frames[:, t] for t in range(3)], axis=-1)
    return convolve(relu(convolve(x, trunk["kernel0"], 2) + trunk["bias0"]), trunk["kernel1"]) + trunk["bias1"]


def apply_projection(projection, features):
    x = apply_linear(projection["linear"], features.reshape(len(features), -1))
    return jnp.tanh(apply_norm(projection["norm"], x, 1))


def apply_perceptron(layers, x):
    for name in ("linear0", "linear1"):
        x = relu(apply_linear(layers[name], x))
    return apply_linear(layers["linear2"], x)


def apply_actor(actor, features):
    return apply_perceptron(actor["perceptron"], apply_projection(actor["projection"], features))


def sample_action(actor, features, noise):
    outputs = apply_actor(actor, features)
    log_std = -10 + 6 * (jnp.tanh(outputs[:, 2:]) + 1)
    action = jnp.tanh(outputs[:, :2] + jnp.exp(log_std) * noise)
    return action, (jax.scipy.stats.norm.logpdf(noise) - log_std - jnp.log(relu(1 - action**2) + 1e-6)).sum(1)


def compute_q_values(critic, features, action):
    x = jnp.concatenate([apply_projection(critic.projection, features), action], axis=1)
    heads = (jax.tree.map(lambda leaf, index=index: leaf[index], critic.heads["twins"]) for index in range(2))
    return [apply_perceptron(head, x)[:, 0] for head in heads]


class UpdateCase:
    """The library's update of `algorithm`, and direct implementations of SAC's terms on the same inputs."""

    def __init__(self, algorithm):
        compiled, result = get_compiled_functions(1, algorithm=algorithm), run_one_update(1, algorithm=algorithm)
        self.algorithm, self.networks = compiled.algorithm, compiled.networks
        self.before, self.after, self.metrics = result.before, jax.device_get(result.after), result.metrics
        state, replay, images = get_update_inputs(algorithm=algorithm)
        sample_inputs = jit_unoptimized(functools.partial(sample_batch_and_draws, compiled))
        self.batch, self.draws = sample_inputs(state.seed, replay, images)
        self.frames = np.asarray(self.batch.observation) / 255
        self.next_frames = np.asarray(self.batch.next_observation) / 255
        self.temperature, adam = np.exp(self.before.log_temperature), self.after.critic_optimizer[0]
        # The critic after its own Adam step, before any auxiliary one.
        self.updated_critic = jax.tree.map(
            lambda old, mu, nu: old - 1e-3 * (10 * mu) / (np.sqrt(1000 * nu) + 1e-8),
            self.before.critic,
            adam.mu,
            adam.nu,
        )

    def compute_target(self, actor_features=None, target_features=None):
        if actor_features is None:
            actor_features = encode_frames(self.before.critic.trunk, self.next_frames)
            target_features = encode_frames(self.before.target.trunk, self.next_frames)
        action, log_probability = sample_action(self.before.actor, actor_features, self.draws.next_noise)
        q = jnp.minimum(*compute_q_values(self.before.target, target_features, action))
        return self.batch.reward + 0.99 * (q - self.temperature * log_probability)

    def compute_bellman_error(self, critic, features, target):
        return sum(compute_mse(q, target) for q in compute_q_values(critic, features, self.batch.action))

    def compute_critic_loss(self, critic, *views):
        """The sum of the views' Bellman errors."""
        target = self.compute_target()
        return sum(self.compute_bellman_error(critic, encode_frames(critic.trunk, view), target) for view in views)

    def compute_actor_loss(self, actor, features, noise, critic_features):
        action, log_probability = sample_action(actor, features, noise)
        q = jnp.minimum(*compute_q_values(self.updated_critic, critic_features, action))
        return jnp.mean(self.temperature * log_probability - q)

    def assert_loss_and_gradient(self, name, compute_loss, params):
        """The update's loss `name` and its gradient equal those of `compute_loss` at `params`."""
        loss, gradient = jit_unoptimized(jax.value_and_grad(compute_loss))(params)
        assert self.metrics[f"{name}_loss"] == pytest.approx(float(loss), rel=1e-4)
        expected = [flatten_tree(tree) for tree in ([gradient] if name == "actor" else gradient)]
        assert_trees_close(get_gradients(self.after)[name], expected)


def test_sada_evaluates_actions_of_both_views_on_clean_view():
    case = UpdateCase("sada")
    critic, actor = case.before.critic, case.before.actor
    views = case.frames, jit_unoptimized(case.algorithm.strong.apply)(case.draws.strong, case.frames)
    case.assert_loss_and_gradient("critic", lambda critic: case.compute_critic_loss(critic, *views) / 4, critic)

    clean, strong = (jit_unoptimized(encode_frames)(critic.trunk, view) for view in views)
    pairs = (clean, case.draws.actor_noise), (strong, case.draws.actor)
    case.assert_loss_and_gradient(
        "actor", lambda actor: sum(case.compute_actor_loss(actor, *pair, clean) for pair in pairs) / 2, actor
    )
    log_probability = np.concatenate([jit_unoptimized(sample_action)(actor, *pair)[1] for pair in pairs])
    (temperature_gradient,) = get_gradients(case.after)["temperature"]
    assert temperature_gradient == pytest.approx(np.mean(case.temperature * (-log_probability + 2)), rel=1e-4)


def test_soda_predicts_ema_embedding_of_second_crop_of_auxiliary_batch():
    case = UpdateCase("soda")
    state, (online, target, (images, _)) = case.before.auxiliary, jax.device_get(case.draws.auxiliary)
    assert online.shape == target.shape == (16, 3, 24, 24, 3) and not np.array_equal(online, target)

    def apply_block(layers, x):
        x = apply_linear(layers["linear0"], x.reshape(len(x), -1))
        return apply_linear(layers["linear1"], relu(apply_norm(layers["norm"], x, 0)))

    def compute_auxiliary_loss(params):
        trunk, projector, predictor = params
        features = encode_frames(trunk, online / 510 + images[:, None] / 510)
        prediction = apply_block(predictor, apply_block(projector, features))
        embedding = apply_block(state.target[1], encode_frames(state.target[0], target / 255))
        return compute_mse(normalize_rows(prediction, 0), normalize_rows(embedding, 0))

    case.assert_loss_and_gradient(
        "critic", lambda critic: case.compute_critic_loss(critic, case.frames), case.before.critic
    )
    params = case.updated_critic.trunk, state.projector, state.predictor
    case.assert_loss_and_gradient("auxiliary", compute_auxiliary_loss, params)
    online_params = flatten_tree((case.after.critic.trunk, case.after.auxiliary.projector))
    expected_target = 0.995 * flatten_tree(state.target) + 0.005 * online_params
    np.testing.assert_allclose(flatten_tree(case.after.auxiliary.target), expected_target, rtol=0, atol=1e-6)


def compute_reference_sensitivity(compute_outputs, frames, grid, first_point):
    size = frames.shape[2]
    stride, sigma, (y, x) = size // grid, 3 * size / 84, np.indices((size, size))
    blurred = ndimage.gaussian_filter(frames, sigma, mode="mirror", truncate=2, axes=(2, 3))
    scores = np.empty((len(frames), grid, grid))
    for row, column in np.ndindex(grid, grid):
        disc = (y - first_point - stride * row) ** 2 + (x - first_point - stride * column) ** 2 <= 1
        mask = ndimage.gaussian_filter(disc.astype(float), 5 * stride / 7)[..., None]
        mask /= mask.max()
        change = np.asarray(compute_outputs(frames * (1 - mask) + blurred * mask)) - np.asarray(compute_outputs(frames))
        scores[:, row, column] = 0.5 * (change**2).sum(1)
    return ndimage.zoom(scores, (1, stride, stride), order=1, mode="nearest", grid_mode=True)


def test_tlda_overlays_only_pixels_with_below_average_sensitivity():
    case = UpdateCase("tlda")
    critic, actor = case.before.critic, case.before.actor
    compute_outputs = jit_unoptimized(lambda frames: apply_actor(actor, encode_frames(critic.trunk, frames)))
    scores = compute_reference_sensitivity(compute_outputs, case.frames, 3, first_point=3)
    is_kept = np.stack([sample_scores > sample_scores.mean() for sample_scores in scores])
    assert 0.2 < is_kept.mean() < 0.8
    overlaid = case.frames / 2 + np.asarray(case.draws.strong[0])[:, None] / 510
    views = case.frames, np.where(is_kept[:, None, :, :, None], case.frames, overlaid)
    case.assert_loss_and_gradient("critic", lambda critic: case.compute_critic_loss(critic, *views) / 2, critic)


def test_tlda_sensitivity_matches_reference_at_paper_size_and_grid():
    class LinearNetworks:
        """A linear policy, so that 144 passes at 84 pixels are cheap."""

        def encode(self, trunk, frames):
            return frames.reshape(len(frames), -1)

        def apply_actor(self, actor, features):
            return features @ actor

    rng = np.random.default_rng(0)
    frames, weights = rng.random((2, 1, 84, 84, 3)), rng.normal(size=(84 * 84 * 3, 4))
    expected = compute_reference_sensitivity(lambda frames: frames.reshape(2, -1) @ weights, frames, 12, first_point=0)
    actual = jit_unoptimized(lambda *arrays: tlda.compute_sensitivity(LinearNetworks(), None, *arrays, 12))
    assert_trees_close(actual(weights, frames), expected)


def test_tlda_memory_does_not_grow_with_grid():
    networks, agent = get_compiled_functions(1, algorithm="tlda").networks, get_update_inputs(algorithm="tlda")[0].agent
    frames = jax.ShapeDtypeStruct((8, 3, 24, 24, 3), jnp.float32)
    compute_sensitivity = jit_unoptimized(tlda.compute_sensitivity, static_argnums=(0, 4))
    compiled = compute_sensitivity.lower(networks, agent.critic.trunk, agent.actor, frames, 12).compile()
    # Evaluating all grid points at once would take 144 copies of the frames.
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 4 * frames.size


def test_cg2a_weights_four_gradients_by_agreement_and_damps_sign_conflicts():
    case = UpdateCase("cg2a")
    (kernels, (low_alpha_images, _, alphas)), damping = jax.device_get(case.draws.critic)
    assert 0.22 <= damping <= 0.28 and 0 <= alphas.min() < alphas.max() <= 0.2
    alphas, images = alphas[:, None, None, None, None], np.asarray(case.draws.strong[0])
    views = [
        case.frames,
        jit_unoptimized(augment.convolution)(case.frames, kernels),
        case.frames / 2 + images[:, None] / 510,
        (1 - alphas) * case.frames + alphas * low_alpha_images[:, None] / 255,
    ]
    differentiate_loss = jit_unoptimized(jax.value_and_grad(case.compute_critic_loss))
    losses, gradients = zip(*(differentiate_loss(case.before.critic, np.float32(view)) for view in views), strict=True)
    gradients = [np.float64(flatten_tree(gradient)) for gradient in gradients]
    agreement = np.array([sum(gradient @ other for other in gradients) for gradient in gradients])
    has_one_sign = np.all([np.sign(gradient) == np.sign(gradients[0]) for gradient in gradients], axis=0)
    assert 0.1 < has_one_sign.mean() < 0.9
    expected = sum(
        weight * (has_one_sign * gradient + damping * (1 - has_one_sign) * gradient)
        for weight, gradient in zip(agreement / abs(agreement).sum(), gradients, strict=True)
    )
    assert case.metrics["critic_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    np.testing.assert_allclose(np.concatenate(get_gradients(case.after)["critic"]), expected, rtol=1e-3, atol=1e-5)


def test_cg2a_gives_opposed_gradient_negative_weight_and_handles_zero_gradients():
    combine_gradients = jit_unoptimized(cg2a.combine_gradients)
    # The sum is (4, 3), so the agreements are 23, 7 and -5. Only the first coordinate has conflicting signs.
    expected = 0.25 * (23 * 5 + 7 * 1 + 5 * 2) / 35, (23 + 7 - 5) / 35
    np.testing.assert_allclose(combine_gradients(np.array([[5.0, 1], [1, 1], [-2, 1]]), 0.25), expected, rtol=1e-6)
    np.testing.assert_array_equal(combine_gradients(np.zeros((3, 2)), 0.25), 0)


def extract_agnostic(params, features, dropout_masks=None):
    """Applies `params["separator"]`: in training mode with `dropout_masks`, and else with its running statistics."""
    x = relu(features)
    for index in range(3):
        layer = params["separator"][f"layer{index}"]
        x = convolve(x, layer["kernel_padded"], padding="SAME")
        if dropout_masks is None:
            x = (x - layer["mean"]) / jnp.sqrt(layer["variance"] + 1e-5) * layer["scale"] + layer["bias"]
        else:
            x = apply_norm(layer, x, (0, 1, 2))
        if index < 2:
            x = relu(x) if dropout_masks is None else relu(x) * dropout_masks[..., index, :] / 0.5
    return x


def test_ear_trains_on_strong_views_and_factorizes_features():
    case = UpdateCase("ear")
    before, updated_critic, draws, action = case.before, case.updated_critic, case.draws, case.batch.action
    apply_strong = jit_unoptimized(case.algorithm.strong.apply)
    key_names = "next action", "target", "critic", "action 0", "judge", "first view", "second view", "next"
    sample_masks = jit_unoptimized(
        lambda data: sample_dropout_masks(jax.random.fold_in(draws.dropout, data), (8, 9, 9))
    )
    masks = {name: np.asarray(sample_masks(np.uint32(zlib.crc32(name.encode())))) for name in key_names}
    assert np.mean(list(masks.values())) == pytest.approx(0.5, abs=0.01)
    assert len({mask.tobytes() for mask in masks.values()}) == len(key_names)

    def encode_agnostic(trunk, params, frames, dropout_masks):
        return extract_agnostic(params, encode_frames(trunk, frames), dropout_masks)

    next_actor_view = apply_strong(draws.critic[0], case.next_frames)
    target_view = jit_unoptimized(case.algorithm.critic_loss.target_augmentation.apply)(
        draws.critic[1], case.next_frames
    )
    encode_compiled = jit_unoptimized(encode_agnostic)
    next_features = encode_compiled(before.critic.trunk, before.actor, next_actor_view, masks["next action"])
    target_features = encode_compiled(before.target.trunk, before.target.projection, target_view, masks["target"])
    critic_view, actor_view, q_view, auxiliary_view = (
        apply_strong(params, case.frames) for params in (draws.strong, *draws.actor, draws.auxiliary)
    )

    def compute_critic_loss(critic):
        features = encode_agnostic(critic.trunk, critic.projection, critic_view, masks["critic"])
        return case.compute_bellman_error(critic, features, case.compute_target(next_features, target_features))

    def compute_actor_loss(actor):
        critic_features = encode_agnostic(updated_critic.trunk, updated_critic.projection, q_view, masks["judge"])
        features = encode_agnostic(updated_critic.trunk, actor, actor_view, masks["action 0"])
        return case.compute_actor_loss(actor, features, draws.actor_noise, critic_features)

    swapped_params = jax.tree.map(lambda rows: np.asarray(rows)[[1, 0, 3, 2, 5, 4, 7, 6]], draws.auxiliary)
    swapped_view = apply_strong(swapped_params, case.frames)

    def compute_auxiliary_loss(params):
        # f: features, z: their agnostic part, e: their environment-specific part. 1 and 2 number the views.
        (trunk, heads), projection = params, params[1]["projection"]
        f1, f2 = relu(encode_frames(trunk, auxiliary_view)), relu(encode_frames(trunk, swapped_view))
        z1 = extract_agnostic(projection, f1, masks["first view"])
        z2 = extract_agnostic(projection, f2, masks["second view"])
        e1, e2, even, odd = f1 - z1, f2 - z2, slice(0, None, 2), slice(1, None, 2)
        separation = jnp.abs((normalize_rows(z1.mean((1, 2)), 0) * normalize_rows(e1.mean((1, 2)), 0)).sum(1)).mean()
        reconstruction = compute_mse(z1[even] + e1[odd], f2[even]) + compute_mse(z1[odd] + e1[even], f2[odd])
        reconstruction += 0.1 * (compute_mse(e1[even], e2[odd]) + compute_mse(e1[odd], e2[even]))
        reconstruction += 0.1 * (compute_mse(z1[even], z2[even]) + compute_mse(z1[odd], z2[odd]))
        model = heads["transition"]
        x = jnp.concatenate([z1, jnp.tile(action[:, None, None], (1, 9, 9, 1))], axis=-1)
        x = relu(convolve(x, model["layer0"]["kernel"], padding="SAME") + model["layer0"]["bias"])
        x = convolve(apply_norm(model["norm"], x, (0, 1, 2)), model["layer1"]["kernel"], padding="SAME")
        prediction = apply_linear(heads["prediction"], apply_projection(projection, relu(x + model["layer1"]["bias"])))
        target_embedding = apply_projection(before.target.projection, target_features)
        shift = compute_mse(normalize_rows(prediction, 1e-3), normalize_rows(target_embedding, 1e-3))
        next_z = encode_agnostic(trunk, projection, case.next_frames, masks["next"])
        embeddings = jnp.concatenate([apply_projection(projection, z) for z in (z1, next_z)], axis=1)
        inverse = compute_mse(apply_perceptron(heads["inverse"], embeddings), action)
        return inverse + 0.01 * separation + reconstruction + 10 * shift

    case.assert_loss_and_gradient("critic", compute_critic_loss, before.critic)
    case.assert_loss_and_gradient("actor", compute_actor_loss, before.actor)
    case.assert_loss_and_gradient("auxiliary", compute_auxiliary_loss, (updated_critic.trunk, before.auxiliary.heads))

    # Acting uses the running statistics, which are an EMA with rate 0.1 of a strong view's batch statistics.
    actor, features = case.after.actor, jit_unoptimized(encode_frames)(updated_critic.trunk, auxiliary_view)
    old_layer, new_layer = before.actor["separator"]["layer0"], actor["separator"]["layer0"]
    outputs = np.asarray(convolve(np.maximum(features, 0), new_layer["kernel_padded"], padding="SAME"))
    for name, statistic in {"mean": outputs.mean((0, 1, 2)), "variance": outputs.var((0, 1, 2))}.items():
        np.testing.assert_allclose(new_layer[name], 0.9 * old_layer[name] + 0.1 * statistic, atol=1e-5)
    expected = jit_unoptimized(lambda actor: apply_actor(actor, extract_agnostic(actor, features)))(actor)
    assert_trees_close(jit_unoptimized(case.networks.apply_actor)(actor, features), expected)
