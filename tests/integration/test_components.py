"""Runs whose encoder, learner, preprocessor or metrics come from an extension."""

import shutil
import sys
from unittest import mock

import custom_components
import jax
import numpy as np
import pytest
import runs

import simgrl_jax
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.runs.array_store import read_arrays
from simgrl_jax.training.trainer import Trainer

SHORT = {"steps": 60, "save_every": 10, "log_every": 20, "eval_modes": ("train",), "record": "none", "workers": 1}


def train(run_dir, extension, algorithm="drq", **overrides):
    return runs.train_run(run_dir, algorithm=algorithm, extension=f"custom_components:{extension}", **SHORT | overrides)


def read_agent(run_dir, step, prefix):
    arrays = read_arrays(run_dir / "checkpoints" / str(step))
    prefix = f"state.agent.{prefix}."
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def test_encoder_state_frozen_parameters_and_own_optimizer(tmp_path):
    # SODA's task has an optimizer over the complete encoder, which must leave the frozen layer alone too.
    train(tmp_path, "use_stateful_encoder", "soda", steps=20, crop_margin=0)
    initial = read_agent(tmp_path, 20, "critic.trunk")
    assert (initial["own.kernel"] == 0.25).all() and not initial["collections.batch_stats.norm.mean"].any()

    result = train(tmp_path, "use_stateful_encoder", "soda", crop_margin=0)
    final, target = (read_agent(tmp_path, 60, f"{name}.trunk") for name in ("critic", "target"))
    assert {name for name in final if np.array_equal(final[name], initial[name])} == {"frozen.kernel", "frozen.bias"}
    # Only the parameters of the critic's optimizer have a moving average, and only they have Adam's moments.
    averaged = {"norm.scale", "norm.bias", "shared.kernel", "shared.bias"}
    assert {name for name in final if not np.array_equal(final[name], target[name])} == averaged
    moments = {name.partition(".mu.trunk.")[2] for name in read_agent(tmp_path, 60, "critic_optimizer")}
    assert {name for name in moments if name and not name.startswith("collections")} == averaged

    # Acting uses the running statistics and no dropout, so an action does not depend on the rest of its batch.
    policy = simgrl_jax.load_policy(tmp_path, trust_code=True)
    observations = np.random.default_rng(0).integers(0, 256, (3, *policy.observation_shape), np.uint8)
    np.testing.assert_allclose(policy(observations[0]), policy(observations)[0], atol=1e-6)
    assert (
        simgrl_jax.evaluate(tmp_path, ["train"], 1, trust_code=True)[0]["returns"] == result.evaluations[0]["returns"]
    )
    assert policy.get_critic().heads["Dense_0"]["kernel"].shape == (17, 2)


def test_misspelled_parameter_name_is_rejected_instead_of_being_trained(tmp_path):
    with pytest.raises(Refusal, match=r"'frozn'\. Did you mean frozen"):
        train(tmp_path, "use_stateful_encoder", options={"frozen_name": "frozn"}, eval_modes=())


def test_components_read_the_update_count_and_log_metrics_across_microbatches(tmp_path):
    train(tmp_path, "report_metrics", batch_size=32, eval_modes=())
    rows = runs.read_log(tmp_path, "metrics")[1:]
    assert [row["updates"] for row in rows] == [22, 42]
    assert [row["top_row"] for row in rows] == pytest.approx([np.mean(range(22)), np.mean(range(22, 42))])
    assert all(0 < row["mean_reward"] < 25 for row in rows)
    simgrl_jax.load_policy(tmp_path)  # The policy's networks are the built-in ones, so it needs no trust.


@pytest.mark.parametrize(
    "options, message",
    [
        ({"name": "return"}, "already in use"),
        ({"name": "target_q"}, "already in use"),
        ({"is_scalar": False}, "scalar"),
    ],
)
def test_invalid_metric_is_rejected_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        train(tmp_path / "run", "report_metrics", options=options, eval_modes=())
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def preprocessed_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("preprocessed") / "run", "subtract_background", steps=100)


def test_preprocessor_is_fitted_on_the_warmup_and_its_outputs_are_stored(preprocessed_run):
    run_dir = preprocessed_run.run_dir
    assert [row.get("fitted_frames") for row in runs.read_log(run_dir, "metrics")] == [22, None, None, None, None]
    stored = np.frombuffer(runs.read_learned_state(run_dir)["frames"], np.uint8).reshape(-1, 12, 12, 1)
    assert len(stored) == 100 + 4  # a frame for each step, and for each of the four episodes' resets
    # With the fitted background most pixels are near 0, in the warm-up's frames too. With the initial one they are not.
    assert (np.median(stored, axis=(1, 2, 3)) < 3).all() and stored.max() > 20


def test_policy_file_applies_the_preprocessor(preprocessed_run, tmp_path):
    path = shutil.copy(preprocessed_run.run_dir / "policy.npz", tmp_path)
    (row,) = simgrl_jax.evaluate(path, ["train"], 1, trust_code=True)
    assert row["returns"] == preprocessed_run.evaluations[0]["returns"]
    policy = simgrl_jax.load_policy(path, trust_code=True)
    observation = np.random.default_rng(0).integers(0, 256, policy.observation_shape, np.uint8)
    encoded = custom_components.BackgroundSubtractor().apply(policy.params["preprocessor"], observation, None)
    expected = jax.jit(policy.networks.select_actions)(policy.params["trunk"], policy.params["actor"], encoded[None])
    np.testing.assert_allclose(policy(observation), expected[0], atol=1e-6)


def test_resume_is_exact_after_a_failure_in_the_fit_and_after_it(preprocessed_run, tmp_path):
    with mock.patch.object(Trainer, "fit_preprocessor", side_effect=Stop("killed")), pytest.raises(Stop):
        train(tmp_path, "subtract_background", steps=40)
    assert not (tmp_path / "policy.npz").exists()
    train(tmp_path, "subtract_background", steps=40, eval_modes=())
    train(tmp_path, "subtract_background", steps=100)
    assert runs.read_learned_state(tmp_path) == runs.read_learned_state(preprocessed_run.run_dir)
    assert runs.read_log(tmp_path, "metrics") == runs.read_log(preprocessed_run.run_dir, "metrics")


@pytest.mark.parametrize("overrides, message", [({"steps": 10}, "warmup_steps"), ({"eval_tid": True}, "eval_tid")])
def test_settings_that_a_preprocessor_cannot_satisfy_are_rejected(tmp_path, overrides, message):
    with pytest.raises(Refusal, match=message):
        train(tmp_path, "subtract_background", **overrides)


EDITABLE_SOURCE = """
import dataclasses
import flax.linen as nn

LEARNING_RATE = {learning_rate}
SCALE = {scale}

class Encoder(nn.Module):
    slope: float

    def __call__(self, frames):
        return nn.leaky_relu(SCALE * frames[:, -1, ::4, ::4] - 0.5, self.slope)

def extend(algorithm, settings):
    learner = dataclasses.replace(algorithm.learner, actor_learning_rate=LEARNING_RATE)
    return dataclasses.replace(algorithm, encoder=Encoder({slope}), learner=learner)
"""


def test_policy_is_rejected_only_if_its_networks_code_has_changed(tmp_path, monkeypatch):
    def install_extension(**edits):
        directory = tmp_path / "-".join(["source", *edits])
        directory.mkdir()
        values = {"learning_rate": 0.001, "scale": 2, "slope": 0.1} | edits
        (directory / "editable.py").write_text(EDITABLE_SOURCE.format(**values))
        monkeypatch.syspath_prepend(directory)
        monkeypatch.delitem(sys.modules, "editable", raising=False)

    install_extension()
    runs.train_run(tmp_path / "run", algorithm="drq", extension="editable:extend", steps=10, eval_modes=())
    install_extension(learning_rate=0.01)
    policy = simgrl_jax.load_policy(tmp_path / "run", trust_code=True)
    assert policy(np.zeros(policy.observation_shape, np.uint8)).shape == (1,)
    for edit, message in (({"scale": 3}, "SCALE: was 2, now 3"), ({"slope": 0.2}, "encoder.slope: was 0.1, now 0.2")):
        install_extension(**edit)
        with pytest.raises(Refusal, match=message):
            simgrl_jax.load_policy(tmp_path / "run", trust_code=True)
