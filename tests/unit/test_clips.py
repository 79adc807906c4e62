"""Locating, verifying and decoding the background clips."""

import hashlib
import itertools
import os
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest

from simgrl_jax.config.modes import get_default_test_mode
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.data import clips
from simgrl_jax.data.directories import get_cache_directory, get_data_directory
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.rendering import procedural_backgrounds
from simgrl_jax.errors import Refusal


def write_clip(path, frames, codec="FFV1"):
    """Writes uint8 RGB (T, H, W, 3). The default `codec` is lossless."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 25, frames.shape[2:0:-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return path


def make_noise_frames(*shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def take_frames(stream, count):
    return np.stack(list(itertools.islice(stream, count)))


@pytest.fixture
def benchmark_directory(tmp_path, monkeypatch):
    """Three placeholder files for video_hard, of which the last has only git's hash."""
    directory = tmp_path / "video_hard"
    directory.mkdir()
    rows = ["file\tgit_blob_sha1\tsha256"]
    for index, content in enumerate([b"zero", b"one"]):
        (directory / f"video{index}.mp4").write_bytes(content)
        rows.append(f"video_hard/video{index}.mp4\t\t{hashlib.sha256(content).hexdigest()}")
    (directory / "video2.mp4").write_bytes(b"hello\n")
    rows.append("video_hard/video2.mp4\tce013625030ba8dba906f756967f9e9ca394464a\t")
    (tmp_path / "clips.tsv").write_text("\n".join(rows))
    monkeypatch.setattr(clips, "CHECKSUM_FILE", tmp_path / "clips.tsv")
    monkeypatch.setenv("SIMGRL_DATA_DIR", str(tmp_path))
    return directory


def test_valid_clips_resolve_to_benchmark_mode(benchmark_directory):
    mode = pickle.loads(pickle.dumps(resolve_mode("Video-Hard")))
    assert (mode.label, mode.clip_count, get_default_test_mode(resolve_task("finger_spin"))) == (
        "video_hard",
        3,
        "video_hard",
    )
    assert mode.digest == hashlib.sha256(b"zeroonehello\n").hexdigest()
    assert [mode.get_clip_name(episode) for episode in (1, 2, 3)] == ["video1.mp4", "video2.mp4", "video0.mp4"]


def test_missing_and_corrupt_clips_are_named(benchmark_directory):
    (benchmark_directory / "video0.mp4").unlink()
    for name in ("video1.mp4", "video2.mp4"):
        (benchmark_directory / name).write_bytes(b"<html>")
    with pytest.raises(Refusal, match=r"Missing: video0.mp4. Corrupt: video1.mp4, video2.mp4. .* fetch video_hard`"):
        resolve_mode("video_hard")
    assert get_default_test_mode(resolve_task("finger_spin")) == "video_procedural"


@pytest.mark.parametrize("name, count", [("video_easy", 10), ("video_hard", 100)])
def test_the_shipped_checksums_list_every_clip(name, count):
    with pytest.raises(Refusal, match=f"needs its {count} clips"):
        resolve_mode(name)


def test_custom_clips_are_sorted_numerically_and_change_the_label(tmp_path):
    for name in ("video10.avi", "video2.avi", "video1.AVI"):
        write_clip(tmp_path / name, make_noise_frames(1, 8, 8))
    for name in ("._video3.avi", "notes.txt"):
        (tmp_path / name).write_text("not a video")
    mode = resolve_mode("video_hard", tmp_path)
    assert mode.label == "video_hard_custom"
    assert [path.name for path in mode.clips] == ["video1.AVI", "video2.avi", "video10.avi"]
    assert resolve_mode("color_hard", tmp_path).label == "color_hard"


@pytest.mark.parametrize("suffix, codec", [(".mpg", "PIM1"), (".WMV", "WMV2"), (".flv", "FLV1"), (".ts", "MPG2")])
def test_additional_containers_are_decoded(tmp_path, suffix, codec):
    write_clip(tmp_path / f"clip{suffix}", np.full((30, 64, 64, 3), (200, 40, 90), np.uint8), codec)
    [path] = resolve_mode("video_hard", tmp_path).clips
    assert (
        np.abs(take_frames(clips.stream_frames(path, 8), 2) - np.array([200, 40, 90])).max() <= 6
    )  # the lossy codecs' error


def test_clips_in_subdirectories_are_used_and_other_entries_are_named(tmp_path, capsys):
    for name in ("day10/a.avi", "day2/a.avi", "a.avi"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_clip(tmp_path / name, make_noise_frames(1, 8, 8))
    (tmp_path / "day2" / "poster.jpg").touch()
    for name, target in {"b.avi": "a.avi", "lost.mp4": "missing", "disk": "unmounted", "day2/loop": ".."}.items():
        (tmp_path / name).symlink_to(target)
    mode = resolve_mode("video_hard", tmp_path)
    assert [mode.get_clip_name(episode) for episode in range(mode.clip_count)] == [
        "a.avi",
        "b.avi",
        "day2/a.avi",
        "day10/a.avi",
    ]
    assert "cannot be opened: day2/loop, day2/poster.jpg, disk, lost.mp4." in capsys.readouterr().err


def test_clip_with_non_utf8_name_is_decoded(tmp_path):
    frames = make_noise_frames(2, 8, 8)
    write_clip(tmp_path / "clip.avi", frames).rename(tmp_path / os.fsdecode(b"caf\xe9.avi"))
    [path] = resolve_mode("video_hard", tmp_path).clips
    np.testing.assert_array_equal(take_frames(clips.stream_frames(path, 8), 2), frames)


def test_unusable_custom_directories_are_rejected(tmp_path):
    with pytest.raises(Refusal, match="no videos"):
        resolve_mode("video_easy", tmp_path)
    with pytest.raises(Refusal, match="absent: No such file"):
        resolve_mode("video_easy", tmp_path / "absent")
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(Refusal, match=r"do not decode: broken.mp4"):
        resolve_mode("video_easy", tmp_path)


@pytest.mark.parametrize("length", [1, 3])
def test_clips_loop_in_rgb_without_antialiasing(tmp_path, length):
    frames = make_noise_frames(length, 32, 48)
    # With half-pixel centers, downscaling by 4 reads rows 1 and 2 of each 4, and by 6 columns 2 and 3 of each 6.
    expected = frames.reshape(length, 8, 4, 8, 6, 3)[:, :, 1:3, :, 2:4].mean(axis=(2, 4)).astype(np.uint8)
    streamed = take_frames(clips.stream_frames(write_clip(tmp_path / "clip.avi", frames), 8, start=4), 5)
    np.testing.assert_array_equal(streamed, expected[np.arange(4, 9) % length])


def test_truncated_clip_loops_over_decodable_frames(tmp_path):
    frames = make_noise_frames(20, 32, 32)
    path = write_clip(tmp_path / "clip.avi", frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) == 20
    streamed = take_frames(clips.stream_frames(path, 32), 12)
    assert sum(np.array_equal(frame, frames[0]) for frame in streamed) == 2


def test_procedural_clips_are_deterministic_animated_and_distinct():
    first, other = (take_frames(procedural_backgrounds.stream_frames(clip, 48), 6).astype(int) for clip in (1, 2))
    np.testing.assert_array_equal(take_frames(procedural_backgrounds.stream_frames(1, 48, start=4), 2), first[4:])
    assert 0.5 < np.abs(first[1] - first[0]).mean() < np.abs(first - other).mean() / 2


def test_tilde_prefix_that_is_not_a_user_is_a_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "~draft").mkdir()
    write_clip(directory / "clip.avi", make_noise_frames(1, 8, 8))
    assert resolve_mode("video_hard", Path("~draft")).clips == (directory / "clip.avi",)
    monkeypatch.setenv("SIMGRL_CACHE_DIR", "~draft")
    monkeypatch.setenv("SIMGRL_DATA_DIR", "~draft")
    assert get_cache_directory().absolute() == get_data_directory().absolute() == directory
