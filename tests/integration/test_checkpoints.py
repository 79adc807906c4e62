"""Asynchronous checkpoints: their contents, their disk usage, and write failures."""

import contextlib
import errno
import gc
import shutil
import threading
import types

import jax
import numpy as np
import psutil
import pytest
import runs

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.distributed.devices import make_mesh
from simgrl_jax.distributed.hosts import SINGLE_HOST
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.runs import frame_chunks, manifests
from simgrl_jax.runs.async_writer import AsyncWriter
from simgrl_jax.runs.checkpoints import Checkpoints
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.training.checkpointing import restore_checkpoint, save_checkpoint
from simgrl_jax.training.overlay_bank import find_overlay_source
from simgrl_jax.training.trainer import Trainer

FRAME_BYTES = 24 * 24 * 3


@pytest.fixture(scope="module")
def trainers():
    """Two trainers with a replay buffer of 24 transitions: one to run, and one to restore into."""
    settings = resolve_settings(runs.make_config(None, replay_capacity=24, action_repeat=100), "debug")
    algorithm, mesh = make_algorithm(settings), make_mesh(jax.devices("cpu"))
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(EnvPool(find_renderer(), 1)) for _ in range(2)]
        yield [Trainer(settings, algorithm, mesh, pool, find_overlay_source(settings, algorithm)) for pool in pools]


def get_state_bytes(trainer):
    return [np.array(leaf).tobytes() for leaf in jax.tree.leaves((trainer.state, trainer.replay))]


def test_checkpoint_holds_the_state_at_save_time_while_training_continues(trainers, tmp_path, monkeypatch):
    """The buffer is empty, one vector step from full, full, just wrapped, and wrapped repeatedly between two saves."""
    monkeypatch.setattr(frame_chunks, "CHUNK_BYTES", 7 * FRAME_BYTES)
    monkeypatch.setattr("simgrl_jax.runs.async_writer.MAX_PENDING_JOBS", 100)
    (trainer, restored), writer, chunks = trainers, AsyncWriter(), []
    write_chunk = frame_chunks.write_chunk
    monkeypatch.setattr(
        frame_chunks, "write_chunk", lambda *arguments: chunks.append(write_chunk(*arguments)) or chunks[-1]
    )
    checkpoints = Checkpoints(RunDirectory(tmp_path / "saved"), SINGLE_HOST, writer)
    for step in (0, 22, 24, 26, 40, 140):
        while trainer.counters.step < step:
            trainer.run_vector_step()
        assert trainer.frame_count == trainer.replay.metadata.frame_count
        expected, disk_ready = get_state_bytes(trainer), threading.Event()
        writer.submit(disk_ready.wait)
        save_checkpoint(trainer, checkpoints, 0)
        trainer.run_vector_step()  # which donates every array, and overwrites frames
        disk_ready.set()
        writer.check_jobs(0)
        directory = shutil.copytree(tmp_path / "saved", tmp_path / str(step))
        restore_checkpoint(restored, Checkpoints(RunDirectory(directory), SINGLE_HOST, AsyncWriter()), pytest.fail)
        assert get_state_bytes(restored) == expected and restored.counters.step == step
    numbers = [number for chunk in chunks for number in range(chunk.start, chunk.stop)]
    assert len(numbers) == len(set(numbers))


def test_long_run_leaks_no_memory_descriptors_threads_or_arrays(trainers, tmp_path):
    (trainer, _), writer, process = trainers, AsyncWriter(), psutil.Process()
    checkpoints = Checkpoints(RunDirectory(tmp_path), SINGLE_HOST, writer)

    def measure_usage_after(step_count):
        for index in range(step_count):
            trainer.run_vector_step()
            if index % 100 == 99:
                trainer.pop_metrics()
                save_checkpoint(trainer, checkpoints, 0)
        writer.check_jobs(0)
        gc.collect()
        processes = [process, *process.children()]
        memory = sum(each.memory_info().rss for each in processes)
        return memory, (sum(each.num_fds() for each in processes), threading.active_count(), len(jax.live_arrays()))

    (memory, counts), (later_memory, later_counts) = measure_usage_after(100), measure_usage_after(200)
    assert later_memory < 1.05 * memory
    assert all(later <= before for before, later in zip(counts, later_counts, strict=True))


def test_wrapped_replay_buffer_uses_at_most_20_percent_more_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_chunks, "CHUNK_BYTES", 4 * FRAME_BYTES)
    sizes, prune = [], Checkpoints.prune

    def measure_then_prune(self):
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "checkpoints" / "frames").glob("*")))
        prune(self)

    monkeypatch.setattr(Checkpoints, "prune", measure_then_prune)
    runs.train_run(tmp_path, steps=540, warmup_steps=540, replay_capacity=400, save_every=1000, eval_modes=())
    replay_bytes = (400 + 2 * 3 + 2 * 6) * FRAME_BYTES  # with the first stacks, and each episode's first frame
    assert replay_bytes < max(sizes) < 1.2 * replay_bytes


def test_insufficient_disk_space_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=200 * FRAME_BYTES))
    with pytest.raises(Refusal, match=r"needs [\d,]+ more bytes .* has 345,600 free"):
        runs.train_run(tmp_path / "run", eval_modes=())
    assert not list(tmp_path.iterdir())


def test_uncreatable_run_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match=r"Cannot write to .*file/run"):
        runs.train_run(tmp_path / "file" / "run", eval_modes=())


def test_failed_write_stops_the_run_and_resume_matches_uninterrupted_run(finished_run_directory, tmp_path, monkeypatch):
    """First an intermediate save fails, then the final one."""
    for failing_step, saved_steps in [(100, []), (200, [100])]:

        def compute_checksum(manifest, failing_step=failing_step, original=manifests._compute_checksum):
            if manifest["counters"]["step"] == failing_step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(manifest)

        with monkeypatch.context() as patch, pytest.raises(Stop, match=r"Stopped at step \d+: .*No space left"):
            patch.setattr(manifests, "_compute_checksum", compute_checksum)
            runs.train_run(tmp_path, eval_modes=())
        assert RunDirectory(tmp_path).list_checkpoint_steps() == saved_steps
        assert (tmp_path / "policy.npz").exists() == bool(saved_steps)
    runs.train_run(tmp_path)
    assert runs.read_learned_state(tmp_path) == runs.read_learned_state(finished_run_directory)
