"""Replay buffers, which also track each environment's current frame stack: one on the host, one on the device."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from benchmarks.baseline.networks import FRAME_COUNT, FRAME_SIZE


class BatchedStepResult(Protocol):
    """One step of E environments."""

    @property
    def frame(self) -> np.ndarray:
        """[E, H, W, 3] uint8."""

    @property
    def reward(self) -> np.ndarray:
        """[E]."""

    @property
    def terminated(self) -> np.ndarray:
        """[E] booleans."""

    @property
    def truncated(self) -> np.ndarray:
        """[E] booleans."""

    @property
    def first_frame(self) -> np.ndarray:
        """[E, H, W, 3] uint8: the next episode's first frame, where one has ended."""


class Transitions(NamedTuple):
    observation: Tensor  # [B, T, 3, H, W] in 0..255
    action: Tensor  # [B, A]
    reward: Tensor  # [B]
    next_observation: Tensor  # [B, T, 3, H, W] in 0..255
    not_done: Tensor  # [B]


def _pack_scalars(actions: np.ndarray, step_result: BatchedStepResult) -> np.ndarray:
    """Returns float32 [E, A + 2]: action, reward and `not_done`, which remains 1 on truncation."""
    return np.column_stack([actions, step_result.reward, np.logical_not(step_result.terminated)]).astype(np.float32)


def _make_transitions(observation: Tensor, next_observation: Tensor, scalars: Tensor) -> Transitions:
    return Transitions(observation, scalars[:, :-2], scalars[:, -2], next_observation, scalars[:, -1])


FrameStack = tuple[np.ndarray, ...]


class HostReplayBuffer:
    """The authors' design: lists of shared frames, concatenated per sample, then transferred and cast to float32."""

    def __init__(self, capacity: int, action_size: int, device: torch.device) -> None:
        self._capacity, self._device = capacity, device
        self._stack_pairs: dict[int, tuple[FrameStack, FrameStack]] = {}
        self._scalars = np.empty((capacity, action_size + 2), np.float32)
        self._stacks: list[FrameStack] = []
        self._transition_count = 0
        self._rng = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self._stack_pairs)

    @staticmethod
    def _to_channels_first(frame: np.ndarray) -> np.ndarray:
        return frame.transpose(2, 0, 1).copy()

    def _to_device(self, stacks: list[FrameStack]) -> Tensor:
        concatenated = np.array([np.concatenate(stack) for stack in stacks])
        return torch.from_numpy(concatenated).to(self._device).float().unflatten(1, (FRAME_COUNT, 3))

    def start_episodes(self, frames: np.ndarray) -> None:
        """Begins an episode in every environment, from [E, H, W, 3] frames."""
        self._stacks = [(self._to_channels_first(frame),) * FRAME_COUNT for frame in frames]

    def add(self, actions: np.ndarray, step_result: BatchedStepResult) -> None:
        """Stores one transition per environment."""
        for env_index, scalar_row in enumerate(_pack_scalars(actions, step_result)):
            slot = self._transition_count % self._capacity
            stack = (*self._stacks[env_index][1:], self._to_channels_first(step_result.frame[env_index]))
            self._stack_pairs[slot], self._scalars[slot] = (self._stacks[env_index], stack), scalar_row
            is_done = step_result.terminated[env_index] or step_result.truncated[env_index]
            self._stacks[env_index] = (
                (self._to_channels_first(step_result.first_frame[env_index]),) * FRAME_COUNT if is_done else stack
            )
            self._transition_count += 1

    def get_current_stacks(self) -> Tensor:
        """Returns the current [E, T, 3, H, W] observations."""
        return self._to_device(self._stacks)

    def sample(self, batch_size: int) -> Transitions:
        slots = self._rng.integers(len(self), size=batch_size).tolist()
        return _make_transitions(
            self._to_device([self._stack_pairs[slot][0] for slot in slots]),
            self._to_device([self._stack_pairs[slot][1] for slot in slots]),
            torch.from_numpy(self._scalars[slots]).to(self._device),
        )


class DeviceReplayBuffer:
    """A ring buffer of uint8 frames on the device, from which stacks are built by index.

    Sampling reads only tensors at fixed addresses, so a CUDA graph can capture it, and insertion never blocks.
    Frames and transitions get consecutive indices. An item's slot is its index modulo the length of its buffer.
    """

    def __init__(self, capacity: int, action_size: int, num_envs: int, device: torch.device) -> None:
        self._capacity, self._device = capacity, device
        # Includes slots for the first frames of episodes of 50 steps or more. Shorter episodes cause early eviction.
        frame_capacity = capacity + capacity // 50 + 2 * (FRAME_COUNT + 1) * num_envs
        self._frames = torch.empty((frame_capacity, 3, FRAME_SIZE, FRAME_SIZE), dtype=torch.uint8, device=device)
        self._frame_slots = torch.zeros((capacity, FRAME_COUNT + 1), dtype=torch.int64, device=device)
        self._scalars = torch.zeros((capacity, action_size + 2), device=device)
        self._stack_slots = torch.zeros((num_envs, FRAME_COUNT), dtype=torch.int64, device=device)
        self._oldest_index_and_length = torch.zeros(2, dtype=torch.int64, device=device)

        self._stacks = np.zeros((num_envs, FRAME_COUNT), np.int64)
        self._min_frame_indices = np.zeros(capacity, np.int64)  # Non-decreasing in the transition index.
        self._frame_count = self._transition_count = self._oldest_index = 0

    def __len__(self) -> int:
        return self._transition_count - self._oldest_index

    def _to_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        # A copy from pageable memory would wait for the updates in flight.
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor

    def _store_frames(self, frames: np.ndarray) -> np.ndarray:
        """Stores [N, H, W, 3] and returns their [N] indices."""
        frame_indices = self._frame_count + np.arange(len(frames))
        channels_first = self._to_device(frames.copy()).permute(0, 3, 1, 2)
        self._frames[self._to_device(frame_indices % len(self._frames))] = channels_first
        self._frame_count += len(frames)
        return frame_indices

    def _update_device_state(self) -> None:
        """Evicts overwritten transitions, and copies the valid index range and the current stacks to the device."""
        self._oldest_index = max(self._oldest_index, self._transition_count - self._capacity)
        oldest_frame_index = self._frame_count - len(self._frames)
        while len(self) and self._min_frame_indices[self._oldest_index % self._capacity] < oldest_frame_index:
            self._oldest_index += 1
        self._oldest_index_and_length.copy_(self._to_device(np.array([self._oldest_index, len(self)])))
        self._stack_slots.copy_(self._to_device(self._stacks % len(self._frames)))

    def _gather_frames(self, slots: Tensor) -> Tensor:
        return self._frames.index_select(0, slots.flatten()).unflatten(0, slots.shape)

    def start_episodes(self, frames: np.ndarray) -> None:
        """Begins an episode in every environment, from [E, H, W, 3] frames."""
        self._stacks[:] = self._store_frames(frames)[:, None]
        self._update_device_state()

    def add(self, actions: np.ndarray, step_result: BatchedStepResult) -> None:
        """Stores one transition per environment."""
        frame_indices = np.column_stack([self._stacks, self._store_frames(step_result.frame)])
        slots = (self._transition_count + np.arange(len(frame_indices))) % self._capacity
        device_slots = self._to_device(slots)
        self._frame_slots[device_slots] = self._to_device(frame_indices % len(self._frames))
        self._scalars[device_slots] = self._to_device(_pack_scalars(actions, step_result))
        self._min_frame_indices[slots] = frame_indices.min()
        self._transition_count += len(frame_indices)

        self._stacks[:] = frame_indices[:, 1:]
        is_done = np.logical_or(step_result.terminated, step_result.truncated)
        if is_done.any():
            self._stacks[is_done] = self._store_frames(step_result.first_frame[is_done])[:, None]
        self._update_device_state()

    def get_current_stacks(self) -> Tensor:
        """Returns the current [E, T, 3, H, W] observations."""
        return self._gather_frames(self._stack_slots)

    def sample(self, batch_size: int) -> Transitions:
        # A CUDA graph would capture the bound of `randint` as a constant, so the bound is applied on the device.
        oldest_index, length = self._oldest_index_and_length.unbind()
        slots = (oldest_index + torch.randint(2**62, (batch_size,), device=self._device) % length) % self._capacity
        frames = self._gather_frames(self._frame_slots[slots])
        return _make_transitions(frames[:, :-1], frames[:, 1:], self._scalars[slots])
