"""Upper estimates of the memory and the disk space that a run needs."""

import dataclasses
import math

import jax
from jax.sharding import Mesh

from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.agents.policy_model import get_rendered_size, get_stored_frame_shape, make_policy_model
from simgrl_jax.agents.update import initialize_agent
from simgrl_jax.config.settings import Settings
from simgrl_jax.distributed.resources import get_free_device_bytes
from simgrl_jax.errors import Refusal
from simgrl_jax.pytrees import count_bytes
from simgrl_jax.replay.buffer import compute_buffer_sizes
from simgrl_jax.runs.frame_chunks import CHUNK_BYTES
from simgrl_jax.training.overlay_bank import get_overlay_image_size

_MAX_ACTION_SIZE = 56  # of the suite's tasks, humanoid_CMU's
_EPISODE_SIMULATOR_STEPS = 1000
_CHECKPOINT_COUNT = 3  # two are kept, and one is being written
_DISK_FRAME_RATIO = 1.2  # to the replay buffer's frames, because the older checkpoint needs some overwritten ones

# By the `repr` of the components, which need not be hashable. A sweep's runs share a few entries.
_parameter_bytes_cache: dict[str, tuple[int, int]] = {}


@dataclasses.dataclass(frozen=True)
class ResourceEstimate:
    """Every device of a run holds a complete copy of the replay buffer and the agent.

    Attributes:
        replay_bytes: The replay buffer's frames and metadata.
        agent_bytes: Networks, targets and optimizers.
        device_bytes: Those two, the overlay images, and an allowance for an update's activations.
        disk_bytes: The run directory's peak size.
    """

    replay_bytes: int
    agent_bytes: int
    device_bytes: int
    disk_bytes: int


def estimate_resources(
    settings: Settings, algorithm: Algorithm, *, action_size: int = _MAX_ACTION_SIZE, episode_steps: int | None = None
) -> ResourceEstimate:
    """The keywords are known once the task is loaded, and tighten the estimate. This starts no JAX backend."""
    episode_steps = episode_steps or math.ceil(_EPISODE_SIMULATOR_STEPS / settings.action_repeat)
    frame_bytes = math.prod(get_stored_frame_shape(settings, algorithm))
    buffer_shape = settings.num_envs, settings.frames, episode_steps
    row_count, slot_count = compute_buffer_sizes(settings.replay_capacity, *buffer_shape)
    # A row holds frame numbers, an action, a reward and two flags. One more row covers the counters.
    metadata_bytes = (row_count + 1) * settings.num_envs * (4 * (settings.frames + 1 + action_size + 1) + 2)
    replay_bytes = slot_count * frame_bytes + metadata_bytes
    agent_bytes, policy_bytes = _count_parameter_bytes(settings, algorithm, action_size)
    # Every trunk layer's float32 output for two views, and as much again for the backward pass.
    map_size = settings.frame_size // settings.first_stride
    activation_bytes = 16 * settings.batch_size * settings.layers * settings.filters * map_size**2
    overlay_bytes = 3 * settings.overlay_bank * (get_overlay_image_size(settings, algorithm) or 0) ** 2

    _, total_frame_count = compute_buffer_sizes(settings.steps, *buffer_shape)
    stale_bytes = max(math.ceil((_DISK_FRAME_RATIO - 1) * slot_count) * frame_bytes, 3 * CHUNK_BYTES)
    chunk_bytes = min(frame_bytes * total_frame_count, frame_bytes * slot_count + stale_bytes)
    # A manifest holds each environment's generator and its episode's actions, as text.
    manifest_bytes = settings.num_envs * (10_000 + 25 * action_size * episode_steps)
    video_count = 0 if settings.record == "none" else len(settings.eval_modes)
    disk_bytes = (
        chunk_bytes
        + _CHECKPOINT_COUNT * (agent_bytes + metadata_bytes + manifest_bytes)
        + 2 * policy_bytes  # while the file is replaced
        + _estimate_log_bytes(settings)
        + video_count * episode_steps * 3 * get_rendered_size(settings, algorithm) ** 2
    )
    device_bytes = replay_bytes + agent_bytes + activation_bytes + overlay_bytes
    return ResourceEstimate(replay_bytes, agent_bytes, device_bytes, disk_bytes)


def check_device_memory(estimate: ResourceEstimate, replay_capacity: int, mesh: Mesh) -> None:
    """Raises `Refusal` if the run does not fit, with a `--replay-capacity` that does."""
    replay_bytes, other_bytes = estimate.replay_bytes, estimate.device_bytes - estimate.replay_bytes
    free_bytes = get_free_device_bytes(mesh.local_devices[0], len(mesh.local_devices))
    if estimate.device_bytes > free_bytes:
        capacity = int(0.98 * replay_capacity * (free_bytes - other_bytes) / replay_bytes)
        hint = (
            f"Pass --replay-capacity {capacity} or less." if capacity > 0 else "Lower --batch-size or --overlay-bank."
        )
        raise Refusal(
            f"A replay buffer of {replay_capacity:,} transitions needs {replay_bytes:,} bytes and the update about "
            f"{other_bytes:,} more, but the device has {free_bytes:,} bytes free. {hint}"
        )


def _estimate_log_bytes(settings: Settings) -> int:
    evaluation_count = settings.steps // settings.eval_every + 2
    bytes_per_evaluation = 1000 + 50 * max(settings.eval_episodes, settings.final_episodes)
    row_count = settings.steps // settings.log_every + 20
    return 500 * row_count + len(settings.eval_modes) * evaluation_count * bytes_per_evaluation


def _count_parameter_bytes(settings: Settings, algorithm: Algorithm, action_size: int) -> tuple[int, int]:
    """The sizes of the agent's state and of the policy's parameters."""
    model = make_policy_model(settings, algorithm, action_size)

    def initialize() -> tuple[object, object]:
        key = jax.random.key(0)
        variables = model.networks.initialize(key)
        preprocessor = model.preprocessor and model.preprocessor.init(key, model.rendered_size)
        return (initialize_agent(algorithm, model.networks, *variables, key), preprocessor), (variables, preprocessor)

    if (cache_key := repr((model, algorithm.learner, algorithm.auxiliary))) not in _parameter_bytes_cache:
        agent, policy = jax.eval_shape(initialize)
        _parameter_bytes_cache[cache_key] = count_bytes(agent), count_bytes(policy)
    return _parameter_bytes_cache[cache_key]
