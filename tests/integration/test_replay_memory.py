"""The replay buffer at the paper's size: its memory use, and offsets beyond 32 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from simgrl_jax.replay import buffer
from simgrl_jax.runs import frame_chunks

insert_transitions = jax.jit(buffer.insert_transitions, donate_argnums=0)


def compile_create_buffer(capacity):
    sizes = {"stack_size": 3, "action_size": 2, "episode_steps": 500}
    return jax.jit(functools.partial(buffer.create_buffer, capacity=capacity, **sizes))


def make_zero_transitions(env_count, frame_size):
    frames, flags = np.zeros((env_count, frame_size, frame_size, 3), np.uint8), np.zeros(env_count, bool)
    actions, rewards = np.zeros((env_count, 2), np.float32), np.zeros(env_count, np.float32)
    return buffer.TransitionBatch(actions, frames, rewards, flags, flags, frames)


@pytest.mark.parametrize(("frame_size", "gigabytes"), [(84, 10.6), (100, 15.0)])
def test_buffer_stores_each_frame_once_and_is_never_copied(frame_size, gigabytes):
    transitions, create_buffer = make_zero_transitions(16, frame_size), compile_create_buffer(500_000)
    replay = jax.eval_shape(create_buffer, transitions.frame)
    assert round(replay.frames.size / 1e9, 1) == gigabytes
    sample_batch = jax.jit(functools.partial(buffer.sample_batch, batch_size=128, discount=0.9))
    lowered = {
        "create": create_buffer.lower(transitions.frame),
        "insert": insert_transitions.lower(replay, transitions),
        "sample": sample_batch.lower(jax.random.key(0), replay),
        "read": frame_chunks._read_frames.lower(replay.frames, np.arange(1000)),
        "write": frame_chunks._write_frames.lower(replay.frames, np.arange(16), transitions.frame),
    }
    memory = {name: function.compile().memory_analysis() for name, function in lowered.items()}
    assert max(analysis.temp_size_in_bytes for analysis in memory.values()) < 100e6
    assert min(memory["insert"].alias_size_in_bytes, memory["write"].alias_size_in_bytes) >= replay.frames.size


@pytest.mark.parametrize(("frame_size", "boundaries"), [(84, (101_449, 202_899)), (100, (71_582, 143_165))])
def test_frames_at_2_and_4_gib_offsets_round_trip_through_buffer_and_chunks(frame_size, boundaries, tmp_path):
    rng, transitions = np.random.default_rng(0), make_zero_transitions(1, frame_size)
    create_buffer = compile_create_buffer(boundaries[1])
    replay = create_buffer(transitions.frame)
    frames_by_number, chunks = {}, []
    for start in (boundaries[0] - 2, boundaries[1] - 2, len(replay.frames) - 5):
        replay = replay._replace(metadata=replay.metadata._replace(frame_count=jnp.int32(start)))
        for number in range(start, start + 5):
            frames_by_number[number] = rng.integers(0, 256, transitions.frame.shape, np.uint8)
            replay = insert_transitions(replay, transitions._replace(frame=frames_by_number[number]))
        block, frame_count = frame_chunks.read_block(replay.frames, start, start + 5)
        chunks.append(frame_chunks.write_chunk(tmp_path, start, block, frame_count))
    read_frames = jax.jit(buffer.read_frames)
    numbers, expected = np.array(list(frames_by_number)), np.concatenate(list(frames_by_number.values()))
    np.testing.assert_array_equal(read_frames(replay.frames, numbers), expected)
    assert not read_frames(replay.frames, np.arange(5)).any()  # A 32-bit offset would have wrapped to these slots.
    del replay
    restored = frame_chunks.restore_frames(create_buffer(transitions.frame).frames, tmp_path, chunks)
    np.testing.assert_array_equal(read_frames(restored, numbers), expected)
