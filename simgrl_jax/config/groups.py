"""The settings that algorithms share, in typed groups. A group's docstring is its description in `--help`."""

import dataclasses
from typing import Any, Literal

from simgrl_jax.config.fields import MIN_POSITIVE, define_setting
from simgrl_jax.config.modes import DEFAULT_MODES_TEXT


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """What to train, and for how long."""

    task: str = define_setting("finger_spin", "Such as finger_spin, robot_reach, brax/hopper or gymnasium/Pendulum-v1.")
    algorithm: str = define_setting("simgrl", "A built-in algorithm.")
    preset: str = define_setting(
        "paper", "debug, small, full or paper.", default_text="full on an accelerator, else small"
    )
    seed: int = define_setting(0, "Seeds all random generators.", 0)
    steps: int = define_setting(500_000, "Budget in agent steps, such as 500k; rounded up to a multiple of num-envs.")


@dataclasses.dataclass(frozen=True)
class ComponentSettings:
    """Replace components of the algorithm. The value own keeps the algorithm's."""

    trunk: Literal["own", "image", "feature"] = define_setting("own", "Whether the trunk stacks images or features.")
    strong_augmentation: Literal[
        "own", "overlay", "shifted_overlay", "convolution", "rotation", "color_jitter", "boxes", "sada_mix", "ear_mix"
    ] = define_setting("own", "With one, an algorithm that has none trains with the SVEA loss.")
    actor_loss: Literal["own", "plain", "sada", "ear"] = define_setting("own", "The views that the actor trains on.")
    extension: str = define_setting("", "Your module:function that modifies the algorithm; see docs/extending.md.")
    options: dict[str, Any] = define_setting({}, "Keyword arguments of the extension, such as weight=0.5 depth=2.")


@dataclasses.dataclass(frozen=True)
class DeviceSettings:
    """Where and how the update is computed."""

    device: Literal["auto", "cpu", "gpu", "tpu"] = define_setting("auto", "The device type.", mutable_on_resume=True)
    devices: int = define_setting(
        1, "Devices that share each batch.", mutable_on_resume=True, default_text="1, or all with several hosts"
    )
    join_timeout: float = define_setting(
        300.0, "Seconds for hosts and devices to connect.", MIN_POSITIVE, 86_400, mutable_on_resume=True
    )
    precision: Literal["float32", "bfloat16"] = define_setting("float32", "Of convolutions and wide matrix products.")
    kernels: Literal["auto", "xla"] = define_setting(
        "auto", "Convolution kernels: tuned to the device, or XLA's.", mutable_on_resume=True
    )
    deterministic: bool = define_setting(False, "On a GPU, use only deterministic operations.", mutable_on_resume=True)


@dataclasses.dataclass(frozen=True)
class EnvironmentSettings:
    """Simulation and rendering."""

    action_repeat: int = define_setting(4, "Simulator steps per agent step.", 1, 1000)
    frame_size: int = define_setting(84, "Height and width of a frame, in pixels.", 8, 512)
    frames: int = define_setting(3, "Frames in an observation.", 1, 32)
    num_envs: int = define_setting(1, "Parallel environments.", 1, 1024)
    workers: int = define_setting(
        0, "Processes that step and render; 0 is one per core.", 0, 1024, mutable_on_resume=True
    )
    worker_timeout: float = define_setting(
        120.0, "Seconds before an unresponsive worker stops the run.", MIN_POSITIVE, mutable_on_resume=True
    )
    renderer: Literal["hardware", "software"] = define_setting(
        "hardware", "The OpenGL backend to try first.", mutable_on_resume=True
    )
    render_quality: Literal["stock", "fast", "coarse"] = define_setting(
        "stock", "fast uses a smaller shadow map. coarse also uses fewer triangles, in training only."
    )


@dataclasses.dataclass(frozen=True)
class NetworkSettings:
    """Sizes of the trunk and the heads."""

    layers: int = define_setting(11, "Convolutions in the trunk.", 1, 100)
    filters: int = define_setting(32, "Filters of a layer whose input is all frames.", 1, 1024)
    frame_layers: int = define_setting(3, "Per-frame layers of a feature trunk.", 1, 100)
    frame_filters: int = define_setting(16, "Filters of a per-frame layer.", 1, 1024)
    first_kernel: int = define_setting(3, "Kernel size of the first layer.", 1, 16)
    first_stride: int = define_setting(2, "Stride of the first layer.", 1, 16)
    second_stride: int = define_setting(1, "Stride of the second layer.", 1, 3)
    color_gain: float = define_setting(1.0, "The first layer's gain on chroma, relative to luma.", MIN_POSITIVE, 100)
    blue_gain: float = define_setting(1.0, "Its additional gain on the blue-yellow axis.", MIN_POSITIVE, 100)
    projection: int = define_setting(100, "Width of the projection after the trunk.", 1, 16_384)
    shared_projection: bool = define_setting(False, "The actor uses the critic's projection, and does not train it.")
    hidden: int = define_setting(1024, "Width of the actor's and the critic's hidden layers.", 1, 16_384)


@dataclasses.dataclass(frozen=True)
class ReplaySettings:
    """The replay buffer and its batches."""

    batch_size: int = define_setting(128, "Transitions in an update, summed over devices.", 1, 65_536)
    auxiliary_batch_size: int = define_setting(0, "Size of an auxiliary task's batch; 0 is twice batch-size.", 0, 2**17)
    replay_capacity: int = define_setting(500_000, "Transitions stored.", default_text="steps, up to 500000")
    n_step: int = define_setting(1, "Steps of reward in a target before it bootstraps.", 1, 100)
    discount: float = define_setting(0.99, "Discount per agent step.", 0, 1)


@dataclasses.dataclass(frozen=True)
class ScheduleSettings:
    """Warm-up and update frequency."""

    updates_per_step: float = define_setting(1.0, "Updates per agent step.", MIN_POSITIVE, 1000)
    warmup_steps: int = define_setting(1000, "Agent steps with random actions before the first update.")
    warmup_updates: int = define_setting(1000, "Updates at the end of the warm-up.", 0)
    warmup_hold: int = define_setting(1, "Steps for which a random action is repeated.")
    warmup_scale: float = define_setting(
        1.0, "Random actions are uniform within +- this, then clipped to [-1, 1].", MIN_POSITIVE
    )


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """Adam's learning rates, and the target networks."""

    critic_learning_rate: float = define_setting(1e-3, "Of the encoder and the critic.", MIN_POSITIVE)
    actor_learning_rate: float = define_setting(1e-3, "Of the actor.", MIN_POSITIVE)
    temperature_learning_rate: float = define_setting(1e-4, "Of SAC's temperature.", 0)
    auxiliary_learning_rate: float = define_setting(3e-4, "Of an auxiliary task.", MIN_POSITIVE)
    initial_temperature: float = define_setting(0.1, "SAC's initial alpha.", MIN_POSITIVE)
    head_target_rate: float = define_setting(0.01, "EMA rate of the target's Q heads.", MIN_POSITIVE, 1)
    trunk_target_rate: float = define_setting(0.05, "EMA rate of the target's encoder and projection.", MIN_POSITIVE, 1)


@dataclasses.dataclass(frozen=True)
class AugmentationSettings:
    """Weak and strong augmentations, and overlay images."""

    overlay: str = define_setting("places365", "Overlay images: procedural, places365, places365_val, or a directory.")
    shift: int = define_setting(4, "Maximum random shift, in pixels.", 0, 512)
    crop_margin: int = define_setting(16, "Pixels by which frames are rendered larger for a random crop.", 0, 512)
    clean_weight: float = define_setting(0.5, "Weight of the clean view in the SVEA loss.", 0, 1)
    overlay_alpha: float = define_setting(0.5, "Blend weight of the overlay image.", 0, 1)
    overlay_alpha_spread: float = define_setting(0.0, "Each sample's alpha is uniform within +- this.", 0, 0.5)
    overlay_shift: int = define_setting(6, "Maximum velocity of a shifted overlay, in pixels per frame.", 0, 64)
    overlay_bank: int = define_setting(8192, "Overlay images on the device at a time.", 1, 1_000_000)
    overlay_refresh: int = define_setting(64, "Updates between two banks of overlay images.")


@dataclasses.dataclass(frozen=True)
class EvaluationSettings:
    """Evaluation during training."""

    eval_modes: tuple[str, ...] = define_setting(
        ("train", "video_hard"),
        "Modes to evaluate; give no value to disable evaluation.",
        mutable_on_resume=True,
        default_text=DEFAULT_MODES_TEXT,
    )
    eval_every: int = define_setting(10_000, "Agent steps between evaluations.", mutable_on_resume=True)
    eval_at_start: bool = define_setting(True, "Also evaluate at step 0.", mutable_on_resume=True)
    eval_episodes: int = define_setting(
        30, "Episodes per mode in an intermediate evaluation.", 1, 10_000, mutable_on_resume=True
    )
    final_episodes: int = define_setting(
        30, "Episodes per mode in the final evaluation.", 1, 10_000, mutable_on_resume=True
    )
    eval_tid: bool = define_setting(False, "Also measure TID in each evaluation.", mutable_on_resume=True)
    record: Literal["none", "mp4", "gif"] = define_setting(
        "mp4", "Video format for each mode's first episode in the final evaluation.", mutable_on_resume=True
    )


@dataclasses.dataclass(frozen=True)
class OutputSettings:
    """Logs and checkpoints."""

    log_every: int = define_setting(1000, "Agent steps between rows of metrics.jsonl.", mutable_on_resume=True)
    save_every: int = define_setting(50_000, "Agent steps between checkpoints.", mutable_on_resume=True)
    tensorboard: bool = define_setting(
        False, "Also log for TensorBoard, which needs the tensorboard extra.", mutable_on_resume=True
    )


@dataclasses.dataclass(frozen=True)
class SharedSettings(  # in reverse, because a dataclass lists the fields of its last base first
    OutputSettings,
    EvaluationSettings,
    AugmentationSettings,
    OptimizerSettings,
    ScheduleSettings,
    ReplaySettings,
    NetworkSettings,
    EnvironmentSettings,
    DeviceSettings,
    ComponentSettings,
    RunSettings,
):
    """All groups."""
