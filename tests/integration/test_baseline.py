"""The PyTorch baseline, against values from the authors' code and against plain NumPy."""

import functools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import reference_files

pytest.importorskip("torch")

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.baseline import attribution, augment
from benchmarks.baseline.graphs import GraphedStep
from benchmarks.baseline.layers import ComputeConfig
from benchmarks.baseline.learner import Learner
from benchmarks.baseline.losses import Batch
from benchmarks.baseline.networks import FEATURE_SIZE, LayerWidths, Networks
from benchmarks.baseline.replay import DeviceReplayBuffer, HostReplayBuffer
from benchmarks.baseline.trainer import Trainer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Padded on a CPU too, so that the GPU code path is always tested. Alignment 16 pads more of the narrow layers than 8.
TUNED_CONFIG = ComputeConfig(channels_last=True, alignment=16)

load_reference = functools.cache(reference_files.load)
requires_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="requires CUDA")
parametrize_algorithm = pytest.mark.parametrize("algorithm", ["simgrl", "sgqn"])
parametrize_tuned = pytest.mark.parametrize("tuned", [False, True], ids=["untuned", "tuned"])


@pytest.fixture(autouse=True)
def disable_tf32():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    saved_flags = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.benchmark = cudnn.allow_tf32 = matmul.allow_tf32 = False
    torch.manual_seed(0)
    yield
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = saved_flags


def to_channels_first(pixels):
    return torch.from_numpy(np.moveaxis(pixels, -1, -3).copy()).to(DEVICE)


def to_channels_last(tensor):
    return np.moveaxis(tensor.cpu().numpy(), -3, -1)


def assert_close(actual, expected, tolerance, name=""):
    np.testing.assert_allclose(actual.detach().cpu().numpy(), expected, rtol=0, atol=tolerance, err_msg=name)


def map_parameter_names(algorithm):
    """Maps each parameter name of the baseline to its name in the authors' code."""
    if algorithm == "simgrl":
        trunk = [f"layers.{n}" for n in range(2, 7, 2)] + [f"layers2.{n}" for n in range(1, 16, 2)]
    else:
        trunk = [f"layers.{n}" for n in range(2, 23, 2)]
    layers, mlps = {}, {"actor.head": "actor.mlp"}
    for name, reference_name in [("actor", "actor"), ("critic", "critic"), ("target", "critic_target")]:
        layers[f"{name}.projection.linear"] = f"{reference_name}.encoder.projection.projection.0"
        layers[f"{name}.projection.norm"] = f"{reference_name}.encoder.projection.projection.1"
        if name != "actor":
            layers |= {
                f"{name}.trunk.layers.{n}": f"{reference_name}.encoder.shared_cnn.{x}" for n, x in enumerate(trunk)
            }
            mlps |= {f"{name}.heads.{n}": f"{reference_name}.Q{n + 1}.trunk" for n in range(2)}
    for name, reference_name in mlps.items():
        layers |= {
            f"{name}.{layer}": f"{reference_name}.{2 * n}" for n, layer in enumerate(["first", "second", "last"])
        }
    if algorithm == "sgqn":
        layers["decoder.linear"] = "decoder.proj"
        layers |= {f"decoder.layers.{n}": f"decoder.conv{n + 1}" for n in range(3)}
    return {
        f"{name}.{kind}": f"{reference_name}.{kind}"
        for name, reference_name in layers.items()
        for kind in ["weight", "bias"]
    }


def load_reference_networks(algorithm, compute_config):
    reference = load_reference(algorithm)
    weights = {
        name: reference[f"weights/{reference_name}"] for name, reference_name in map_parameter_names(algorithm).items()
    }
    layer_widths = {name.removesuffix(".bias"): len(value) for name, value in weights.items()}
    decoder = LayerWidths.decoder
    if algorithm == "sgqn":
        decoder = (
            layer_widths["decoder.linear"] // FEATURE_SIZE**2,
            layer_widths["decoder.layers.0"],
            layer_widths["decoder.layers.1"],
        )
    widths = LayerWidths(
        actions=layer_widths["actor.head.last"] // 2,
        frame_filters=layer_widths["critic.trunk.layers.0"],
        filters=layer_widths["critic.trunk.layers.10"],
        projection=layer_widths["actor.projection.linear"],
        hidden=layer_widths["actor.head.first"],
        decoder=decoder,
    )
    networks = Networks(algorithm, widths, compute_config)
    state = {name: torch.from_numpy(value) for name, value in weights.items()}
    networks.load_state_dict(state | {"log_alpha": networks.log_alpha})
    return networks.to(DEVICE)


def make_reference_learner(algorithm, tuned):
    return Learner(load_reference_networks(algorithm, TUNED_CONFIG if tuned else ComputeConfig()), tuned=tuned)


def load_reference_batch(algorithm, update=0):
    reference = load_reference(algorithm)
    to_tensor = functools.partial(torch.tensor, device=DEVICE)
    return Batch(
        observation=to_channels_first(reference["obs"]),
        action=to_tensor(reference["action"]),
        reward=to_tensor(reference["reward"]),
        next_observation=to_channels_first(reference["next_obs"]),
        not_done=to_tensor(reference["not_done"]),
        next_noise=to_tensor(reference["noise_next"][update]),
        actor_noise=to_tensor(reference["noise_actor"][update]),
        overlay_image=to_channels_first(reference["overlay_image"]),
        overlay_velocity=to_tensor(reference["overlay_velocity"]).long() if algorithm == "simgrl" else None,
        mask_fill=to_tensor(reference["mask_fill"][update]) if algorithm == "sgqn" else None,
    )


@torch.no_grad()
def compute_outputs(networks, batch):
    mean, log_std = networks.actor(networks.critic.trunk(batch.observation))
    return {
        "mean_action": mean.tanh(),
        "log_std": log_std,
        "q": networks.critic(batch.observation, batch.action),
        "target_critic_q": networks.target(batch.observation, batch.action),
        "log_alpha": networks.log_alpha,
    }


def check_three_updates(algorithm, networks, update):
    """Asserts that three calls of `update` reproduce the reference losses and the final outputs of `networks`."""
    reference, losses = load_reference(algorithm), {}
    for index, is_even_update in enumerate([True, False, True]):
        for name, loss in update(load_reference_batch(algorithm, index), is_even_update=is_even_update).items():
            losses.setdefault(f"loss/{name}", []).append(loss.item())
    assert set(losses) == {key for key in reference if key.startswith("loss/")}
    for key, values in losses.items():
        np.testing.assert_allclose(values, reference[key], rtol=1e-3, atol=1e-3, err_msg=key)
    tolerances = {"mean_action": 2e-3, "log_std": 1e-2, "q": 2e-3, "target_critic_q": 5e-4, "log_alpha": 1e-6}
    for name, value in compute_outputs(networks, load_reference_batch(algorithm)).items():
        assert_close(value, reference[f"after/{name}"], tolerances[name], name)


@parametrize_algorithm
@parametrize_tuned
def test_outputs_match_reference(algorithm, tuned):
    for name, value in compute_outputs(
        make_reference_learner(algorithm, tuned).networks, load_reference_batch(algorithm)
    ).items():
        assert_close(value, load_reference(algorithm)[f"before/{name}"], 5e-5, name)


@parametrize_algorithm
def test_overlay_matches_reference(algorithm):
    batch = load_reference_batch(algorithm)
    if algorithm == "simgrl":
        overlaid = augment.shifted_overlay(batch.observation, batch.overlay_image, batch.overlay_velocity)
    else:
        overlaid = augment.overlay(batch.observation, batch.overlay_image)
    np.testing.assert_array_equal(to_channels_last(overlaid), load_reference(algorithm)["augmented_obs"])


@parametrize_algorithm
@parametrize_tuned
def test_gradients_match_reference(algorithm, tuned):
    learner, names, gradients = make_reference_learner(algorithm, tuned), map_parameter_names(algorithm), {}

    def record_gradients(*_):
        for name, parameter in learner.networks.named_parameters():
            if parameter.grad is not None and name in names:
                gradients[f"gradients/{names[name]}"] = parameter.grad.clone()

    learner.critic_optimizer.register_step_pre_hook(record_gradients)
    learner.actor_optimizer.register_step_pre_hook(record_gradients)
    learner.update(load_reference_batch(algorithm), is_even_update=True)
    expected = {key: value for key, value in load_reference(algorithm).items() if key.startswith("gradients/")}
    assert set(gradients) == set(expected)
    for key, value in expected.items():
        assert_close(gradients[key], value, 1e-5 + 2e-3 * np.abs(value).max(), key)


@parametrize_tuned
def test_attribution_and_mask_match_reference(tuned):
    reference = load_reference("sgqn")
    gradient, _ = make_reference_learner("sgqn", tuned).compute_attribution(load_reference_batch("sgqn"))
    expected = reference["attribution"]
    assert_close(gradient[: len(expected)].movedim(2, -1), expected, 1e-4 * np.abs(expected).max())
    mask = attribution.compute_attribution_mask(gradient)[:, :, 0].cpu().numpy()
    assert np.sum(mask != reference["attribution_mask_95"]) <= 8


@parametrize_algorithm
@parametrize_tuned
def test_three_updates_match_reference(algorithm, tuned):
    learner = make_reference_learner(algorithm, tuned)
    check_three_updates(algorithm, learner.networks, learner.update)


@requires_cuda
@parametrize_algorithm
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_three_graphed_updates_match_reference(algorithm, compile):
    networks = load_reference_networks(algorithm, TUNED_CONFIG)
    inputs = load_reference_batch(algorithm)
    stream = torch.cuda.Stream()
    learner = Learner(networks, tuned=True, compile=compile)
    adam_states = {}
    hook = register_optimizer_step_post_hook(lambda adam, *_: adam_states.update({id(adam): adam.state}))
    steps = {
        is_even_update: GraphedStep(functools.partial(learner.update, inputs, is_even_update=is_even_update), stream)
        for is_even_update in [True, False]
    }
    with hook:
        for step in steps.values():
            step()

    # Undo the warm-up, so that all three updates come from the graphs.
    networks.load_state_dict(load_reference_networks(algorithm, TUNED_CONFIG).state_dict())
    for state in adam_states.values():
        for moments in state.values():
            for tensor in moments.values():
                tensor.zero_()

    def update(batch, is_even_update):
        for static_input, value in zip(inputs, batch, strict=True):
            if static_input is not None:
                static_input.copy_(value)
        return steps[is_even_update]()

    check_three_updates(algorithm, networks, update)


@parametrize_algorithm
def test_bfloat16_layers_keep_float32_outputs_losses_and_parameters(algorithm):
    networks = load_reference_networks(algorithm, ComputeConfig(torch.bfloat16, channels_last=True, alignment=8))
    batch, expected = load_reference_batch(algorithm), load_reference(algorithm)
    results = compute_outputs(networks, batch)
    assert 1e-4 < np.abs(results["q"].cpu().numpy() - expected["before/q"]).max() < 0.1
    losses = Learner(networks, tuned=True).update(batch, is_even_update=True)
    assert losses["critic"].item() == pytest.approx(expected["loss/critic"][0], rel=0.1)
    assert {value.dtype for value in [*results.values(), *losses.values(), *networks.parameters()]} == {torch.float32}


@pytest.mark.parametrize(
    "algorithm, tuned, expected",
    [
        ("simgrl", False, [5, 3]),
        ("simgrl", True, [3, 2]),
        ("sgqn", False, [8, 5]),
        ("sgqn", True, [5, 3]),
    ],
)
def test_online_trunk_call_counts_in_even_and_odd_updates(algorithm, tuned, expected):
    learner, calls = make_reference_learner(algorithm, tuned), {True: [], False: []}
    for is_even_update, recorded_calls in calls.items():
        with learner.networks.critic.trunk.register_forward_hook(
            lambda *_, recorded_calls=recorded_calls: recorded_calls.append(1)
        ):
            learner.update(load_reference_batch(algorithm), is_even_update=is_even_update)
    assert [len(recorded_calls) for recorded_calls in calls.values()] == expected


def test_shift_matches_crop_of_edge_padded_frames():
    frames = np.random.default_rng(0).integers(256, size=(3, 2, 6, 7, 3), dtype=np.uint8)
    offsets = [(-4, 4), (0, 0), (3, -1)]
    padded = np.pad(frames, [(0, 0), (0, 0), (4, 4), (4, 4), (0, 0)], mode="edge")
    expected = [stack[:, 4 + dy : 10 + dy, 4 + dx : 11 + dx] for stack, (dy, dx) in zip(padded, offsets, strict=True)]
    shifted = augment.shift(to_channels_first(frames), torch.tensor(offsets, device=DEVICE))
    np.testing.assert_array_equal(to_channels_last(shifted), expected)


def test_attribution_mask_matches_interpolated_quantile_threshold():
    gradient = np.random.default_rng(0).normal(size=(2, 3, 3, 9, 10)).astype(np.float32)
    gradient[0, 0] = gradient[0, 0].round()  # Ties.
    magnitude = np.abs(gradient).max(axis=2, keepdims=True)
    expected = magnitude >= np.quantile(magnitude, 0.95, axis=(3, 4), keepdims=True)
    np.testing.assert_array_equal(attribution.compute_attribution_mask(torch.from_numpy(gradient)), expected)


def make_constant_frames(pixel_values):
    return np.broadcast_to(np.asarray(pixel_values, np.uint8)[:, None, None, None], (len(pixel_values), 84, 84, 3))


def get_pixel_values(stacks):
    return stacks[:, :, 0, 0, 0].int().tolist()


@pytest.mark.parametrize("done_probability", [0.1, 1.0])
@pytest.mark.parametrize("kind", ["host", "device"])
def test_replay_buffer_retains_newest_transitions_across_episodes_and_wraparound(kind, done_probability):
    capacity, env_count, rng = 31, 2, np.random.default_rng(0)
    replay = (
        HostReplayBuffer(capacity, 1, DEVICE) if kind == "host" else DeviceReplayBuffer(capacity, 1, env_count, DEVICE)
    )
    replay.start_episodes(make_constant_frames([0, 1]))
    stacks, history = [[0] * 3, [1] * 3], []
    for step_index in range(1, 41):
        pixel_values, is_done = 4 * step_index + np.arange(env_count), rng.random(env_count) < done_probability
        terminated = is_done & (rng.random(env_count) < 0.5)
        steps = SimpleNamespace(
            frame=make_constant_frames(pixel_values),
            reward=pixel_values / 2,
            terminated=terminated,
            truncated=is_done & ~terminated,
            first_frame=make_constant_frames(pixel_values + 2),
        )
        replay.add(-pixel_values[:, None], steps)
        for env_index, pixel_value in enumerate(pixel_values.tolist()):
            next_stack = [*stacks[env_index][1:], pixel_value]
            history.append((*stacks[env_index], -pixel_value, pixel_value / 2, *next_stack, 1 - terminated[env_index]))
            stacks[env_index] = [pixel_value + 2] * 3 if is_done[env_index] else next_stack
        assert get_pixel_values(replay.get_current_stacks()) == stacks

        if step_index % 8 == 1:
            sample = replay.sample(400)
            columns = [get_pixel_values(field) if field.ndim == 5 else field.tolist() for field in sample]
            assert set(map(tuple, np.column_stack(columns))) == set(history[-len(replay) :])
    expects_early_eviction = kind == "device" and done_probability == 1
    assert capacity // 2 < len(replay) < capacity if expects_early_eviction else len(replay) == capacity


def make_trainer(**overrides):
    settings = {
        "algorithm": "simgrl",
        "tuned": True,
        "precision": "float32",
        "device": DEVICE.type,
        "batch_size": 2,
        "action_size": 3,
        "num_envs": 2,
        "capacity": 16,
        "images": np.random.default_rng(0).integers(256, size=(3, 120, 120, 3), dtype=np.uint8),
        "compile": False,
    }
    return Trainer(**settings | overrides)


@parametrize_algorithm
@parametrize_tuned
def test_trainer_resamples_actions_and_alternates_even_and_odd_updates(algorithm, tuned):
    trainer, rng = make_trainer(algorithm=algorithm, tuned=tuned), np.random.default_rng(0)
    frames, not_ended = rng.integers(256, size=(2, 84, 84, 3), dtype=np.uint8), np.zeros(2, bool)
    trainer.start_episodes(frames)
    with pytest.raises(RuntimeError, match="replay buffer is empty"):
        trainer.update()

    steps = SimpleNamespace(
        frame=frames, reward=np.ones(2), terminated=not_ended, truncated=not_ended, first_frame=frames
    )
    actions = [trainer.sample_actions() for _ in range(3)]
    assert (actions[2].shape, actions[2].dtype) == ((2, 3), np.float32)
    assert len({action.tobytes() for action in actions}) == 3
    trainer.add_transitions(actions[2], steps)

    previous = {}
    for index in range(6):
        trainer.update()
        trainer.synchronize()
        losses = trainer.get_losses()
        assert set(losses) == {"critic", "actor", "alpha"} | ({"auxiliary"} if algorithm == "sgqn" else set())
        assert np.isfinite(list(losses.values())).all()
        changed = {name for name, loss in losses.items() if loss != previous.get(name)}
        assert changed == ({"critic"} if index % 2 else set(losses))
        previous = losses
    assert (trainer.get_peak_device_bytes() is None) == (DEVICE.type == "cpu")


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"algorithm": "svea"}, "algorithm"),
        ({"precision": "float16"}, "precision"),
        ({"tuned": False, "precision": "bfloat16"}, "tuned=True"),
        ({"tuned": False, "compile": True}, "tuned=True"),
        ({"capacity": 1}, "capacity"),
        ({"images": np.zeros((2, 84, 84, 3), np.uint8)}, "images"),
    ],
)
def test_trainer_error_names_invalid_argument(overrides, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**overrides)


def test_baseline_imports_no_jax():
    code = "import sys, benchmarks.baseline.trainer; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
