"""Atomic writes, videos, and the paths that commands accept."""

import contextlib
import dataclasses
import os
import resource
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from simgrl_jax import commands
from simgrl_jax.evaluation.recording import write_video
from simgrl_jax.file_io import write_atomically


@contextlib.contextmanager
def limit_file_size(byte_count):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def test_concurrent_atomic_writes_to_one_path_both_succeed(tmp_path):
    with write_atomically(tmp_path / "score.json") as first, write_atomically(tmp_path / "score.json") as second:
        first.write_text("first")
        second.write_text("second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"score.json": "first"}


def test_failed_write_removes_its_temporary_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "100") as temporary_path:
        (temporary_path / "arrays").mkdir(parents=True)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("directory", ["run-06:00", os.fsdecode(b"caf\xe9")], ids=["colon", "latin1"])
def test_mp4_is_h264_and_contains_every_frame_for_any_path(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = np.full((10, 24, 24, 3), (200, 120, 0), np.uint8)
    frames[..., 2] = 20 * np.arange(10)[:, None, None]
    write_video(Path(directory, "train.mp4"), frames)
    with Path(directory, "train.mp4").open("rb") as file, av.open(file) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        colors = [frame.to_ndarray(format="rgb24")[9, 9] for frame in container.decode(video=0)]
    np.testing.assert_allclose(np.int32(colors), frames[:, 0, 0], atol=5)


@pytest.mark.parametrize("name", ["train.mp4", "train.gif"])
def test_failed_video_write_raises_and_keeps_the_previous_file(name, tmp_path):
    (tmp_path / name).write_text("previous")
    frames = np.random.default_rng(0).integers(0, 256, (5, 24, 24, 3), np.uint8)
    with pytest.raises(OSError, match="File too large"), limit_file_size(2000):
        write_video(tmp_path / name, frames)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "previous"}


def test_path_flags_expand_the_home_directory(tmp_path, monkeypatch):
    @dataclasses.dataclass
    class Flags:
        out: Path | None = None
        directories: tuple[Path, ...] = ()

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["command", "--out=~/scores", "--directories", "~/a", "~no-such-user"])
    flags = commands.run_command(Flags, lambda flags: flags, "command")
    assert flags == Flags(tmp_path / "scores", (tmp_path / "a", Path("~no-such-user")))
