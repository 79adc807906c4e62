"""Action selection, replay insertion and updates, with the interface that the wall-clock benchmark uses."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.baseline import augment, tuning
from benchmarks.baseline.graphs import GraphedStep
from benchmarks.baseline.layers import ComputeConfig
from benchmarks.baseline.learner import Learner, maybe_compile
from benchmarks.baseline.losses import Batch
from benchmarks.baseline.networks import FRAME_COUNT, FRAME_SIZE, LayerWidths, Networks
from benchmarks.baseline.replay import BatchedStepResult, DeviceReplayBuffer, HostReplayBuffer

ALGORITHMS = ("simgrl", "sgqn")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
IMAGE_SIZE = FRAME_SIZE + 2 * FRAME_COUNT * augment.MAX_OVERLAY_VELOCITY


class Trainer:
    """SimGRL or SGQN at the paper's sizes, in one of two variants.

    The untuned variant follows the authors' code: eager, float32, NCHW, with the replay buffer on the host and the
    losses copied to the host after every update. The tuned variant is channels-last, with the replay buffer on the
    device, fused Adam and one trunk pass for the actor's update. On CUDA it is compiled and runs as CUDA graphs, at
    full speed after 4 calls of `update` and 2 of `sample_actions`.

    Args:
        algorithm: `simgrl` or `sgqn`.
        tuned: Whether to use the tuned variant.
        precision: `float32`, or `bfloat16` for the tuned variant.
        device: `cpu` or `cuda`.
        capacity: The capacity of the replay buffer, in transitions.
        images: [N, 120, 120, 3] uint8, the overlay images.
        compile: Whether the tuned variant uses `torch.compile`. By default, it does on devices where that is faster.
    """

    def __init__(
        self,
        algorithm: str,
        tuned: bool,
        precision: str,
        device: str,
        batch_size: int,
        action_size: int,
        num_envs: int,
        capacity: int,
        images: np.ndarray,
        compile: bool | None = None,
    ) -> None:
        if algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}")
        if precision not in DTYPES:
            raise ValueError(f"precision must be one of {', '.join(DTYPES)}, not {precision!r}")
        if not tuned and (compile or precision != "float32"):
            raise ValueError("compile and bfloat16 need tuned=True: the untuned variant is eager float32")
        if capacity < num_envs:
            raise ValueError(f"capacity must be at least num_envs, {num_envs}, not {capacity}")
        if images.dtype != np.uint8 or images.shape[1:] != (IMAGE_SIZE, IMAGE_SIZE, 3) or not len(images):
            raise ValueError(
                f"images must be uint8 (N, {IMAGE_SIZE}, {IMAGE_SIZE}, 3), not {images.dtype} {images.shape}"
            )

        self._algorithm, self._tuned, self._device = algorithm, tuned, torch.device(device)
        self._batch_size, self._action_size = batch_size, action_size
        self._is_cuda = self._device.type == "cuda"
        if compile is None:
            compile = tuned and tuning.should_compile_by_default(self._device)
        tuning.configure_process(self._device, tuned=tuned)

        compute_config = tuning.make_tuned_compute_config(DTYPES[precision], self._device) if tuned else ComputeConfig()
        self.networks = Networks(algorithm, LayerWidths(action_size), compute_config).to(self._device)
        self._learner = Learner(self.networks, tuned=tuned, compile=compile)
        self._shift = maybe_compile(compile, _shift_observations)
        self._images = torch.from_numpy(images.transpose(0, 3, 1, 2).copy()).to(self._device)
        self._replay = (
            DeviceReplayBuffer(capacity, action_size, num_envs, self._device)
            if tuned
            else HostReplayBuffer(capacity, action_size, self._device)
        )
        self._update_count = 0
        self._losses: dict[str, Tensor] = {}

        self._action_sampler: Callable[[], Tensor] = self._sample_action_tensor
        self._updates: list[Callable[[], dict[str, Tensor]]] = [
            functools.partial(self._sample_and_update, is_even_update=is_even_update)
            for is_even_update in (True, False)
        ]
        if self._is_cuda and tuned:
            stream = torch.cuda.Stream()
            self._action_sampler = GraphedStep(self._action_sampler, stream)
            self._updates = [GraphedStep(update, stream) for update in self._updates]

    def start_episodes(self, frames: np.ndarray) -> None:
        """Begins the episodes, from [E, 84, 84, 3] uint8 frames."""
        self._replay.start_episodes(frames)

    def sample_actions(self) -> np.ndarray:
        """Returns float32 [E, A] actions, sampled for the current frame stacks."""
        return self._action_sampler().cpu().numpy()

    def add_transitions(self, actions: np.ndarray, steps: BatchedStepResult) -> None:
        """Stores the transitions that resulted from [E, A] `actions`."""
        self._replay.add(actions, steps)

    def update(self) -> None:
        """Runs one update on a sampled batch; even and odd updates alternate. The tuned variant does not block."""
        if not len(self._replay):
            raise RuntimeError("the replay buffer is empty: call add_transitions() before update()")
        losses = self._updates[self._update_count % 2]()
        self._losses |= losses if self._tuned else {name: loss.cpu() for name, loss in losses.items()}
        self._update_count += 1
        if self._is_cuda and self._update_count == len(self._updates):
            # Excludes the workspaces of cuDNN's autotuning from the peak memory.
            torch.cuda.reset_peak_memory_stats()

    def synchronize(self) -> None:
        """Blocks until the device is idle."""
        if self._is_cuda:
            torch.cuda.synchronize()

    def get_losses(self) -> dict[str, float]:
        """Returns the latest value of each loss."""
        return {name: loss.item() for name, loss in self._losses.items()}

    def get_peak_device_bytes(self) -> int | None:
        """Returns the peak tensor memory since the first two updates, or None on a CPU."""
        return torch.cuda.max_memory_allocated() if self._is_cuda else None

    def _sample_action_tensor(self) -> Tensor:
        with torch.no_grad():
            features = self.networks.critic.trunk(self._replay.get_current_stacks())
            noise = torch.randn(len(features), self._action_size, device=self._device)
            return self.networks.actor.sample(features, noise)[0]

    def _sample_and_update(self, *, is_even_update: bool) -> dict[str, Tensor]:
        return self._learner.update(self._sample_batch(), is_even_update=is_even_update)

    def _sample_batch(self) -> Batch:
        batch_size, device = self._batch_size, self._device
        sample = self._replay.sample(batch_size)
        offsets = torch.randint(-augment.MAX_SHIFT, augment.MAX_SHIFT + 1, (2, batch_size, 2), device=device)
        observation, next_observation = self._shift(sample.observation, sample.next_observation, offsets)
        batch = Batch(
            observation,
            sample.action,
            sample.reward,
            next_observation,
            sample.not_done,
            next_noise=torch.randn(batch_size, self._action_size, device=device),
            actor_noise=torch.randn(batch_size, self._action_size, device=device),
            overlay_image=self._images.index_select(0, torch.randint(len(self._images), (batch_size,), device=device)),
        )
        if self._algorithm == "simgrl":
            max_velocity = augment.MAX_OVERLAY_VELOCITY
            return batch._replace(
                overlay_velocity=torch.randint(-max_velocity, max_velocity + 1, (batch_size, 2), device=device)
            )
        min_pixel, max_pixel = observation.aminmax()
        return batch._replace(mask_fill=min_pixel + torch.rand((), device=device) * (max_pixel - min_pixel))


def _shift_observations(observation: Tensor, next_observation: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    return augment.shift(observation, offsets[0]), augment.shift(next_observation, offsets[1])
