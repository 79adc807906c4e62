"""The Distracting Control Suite and DMC-GB2's geometric modes."""

import dataclasses
import importlib
import itertools
import json
import os
import shutil

import numpy as np
import psutil
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation
from simulators import compute_mean_difference, find_software_renderer, import_suite, make_test_scene, open_environment

from simgrl_jax import evaluate
from simgrl_jax.config.modes import GEOMETRIC_MODES, INTENSITIES
from simgrl_jax.data import davis
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.errors import Refusal
from simgrl_jax.evaluation.recording import write_video


@pytest.fixture
def videos(tmp_path, monkeypatch):
    """A directory in DAVIS's layout. A frame's red channel encodes its video, and its green channel its index."""
    root = tmp_path / "davis" / "DAVIS" / "JPEGImages" / "480p"
    for video, name in enumerate(davis.VIDEO_NAMES):
        (root / name).mkdir(parents=True)
        for frame_index in range(5):
            Image.new("RGB", (32, 18), (video * 4, frame_index * 50, 200)).save(
                root / name / f"{frame_index:05}.jpg", quality=98
            )
    monkeypatch.setenv("SIMGRL_DATA_DIR", str(tmp_path))
    return root


@pytest.fixture
def camera_poses():
    import_suite()
    return importlib.import_module("simgrl_jax.envs.rendering.camera_poses")


def test_each_intensity_uses_a_prefix_of_the_videos(videos):
    modes = [resolve_mode(name) for name in INTENSITIES]
    assert [mode.clip_count for mode in modes] == [2, 2, 4, 6, 8, 60, 60, 60]
    assert sorted(davis.VIDEO_NAMES) == davis.VIDEO_NAMES
    assert {modes[2].get_clip_name(episode, 42) for episode in range(1, 31)} == {
        "bear",
        "bmx-bumps",
        "boat",
        "boxing-fisheye",
    }
    Image.new("RGB", (8, 8)).save(videos / "bear" / "00004.jpg")
    assert resolve_mode("distracting_0.1").digest != modes[2].digest


@pytest.mark.parametrize(
    "corrupt_data, message",
    [
        (lambda root: shutil.rmtree(root / "boat"), "Missing: boat"),
        (lambda root: shutil.rmtree(root.parents[2]), "Missing: bear, bmx-bumps.*experiments.data fetch davis"),
        (lambda root: (root / "bear/00002.jpg").unlink(), "Missing: bear/00002.jpg"),
        (lambda root: (root / "bear/00002.jpg").write_bytes(b""), "Corrupt: bear/00002.jpg"),
        (
            lambda root: (path := root / "boat/00000.jpg").write_bytes(path.read_bytes()[:-20]),
            "Corrupt: boat/00000.jpg",
        ),
    ],
)
def test_missing_or_corrupt_frames_are_rejected_by_name(videos, corrupt_data, message):
    resolve_mode("distracting_0.1")
    corrupt_data(videos)
    with pytest.raises(Refusal, match=message):
        resolve_mode("distracting_0.1")


def test_frames_of_any_color_mode_are_sorted_and_converted_to_rgb(tmp_path):
    Image.new("L", (3, 40), 90).save(tmp_path / "9.JPG")
    Image.fromarray(np.full((5, 5), 32768, np.uint16)).save(tmp_path / "10.PNG")
    Image.new("CMYK", (1, 1), (0, 255, 255, 0)).save(tmp_path / "11.Jpeg")
    for other in ("._9.JPG", "notes.txt"):
        (tmp_path / other).write_text("no image")
    frames = np.stack([davis.read_frame(path, 6) for path in davis.list_frames(tmp_path)])
    assert (frames.shape, frames.dtype) == ((3, 6, 6, 3), np.uint8)
    np.testing.assert_allclose(frames[:, 3, 3], [(90, 90, 90), (128, 128, 128), (255, 0, 0)], atol=2)


def test_skybox_plays_forward_and_backward_at_one_frame_per_two_control_steps(videos):
    with open_environment("cartpole_swingup", "distracting_0.05", size=32, repeat=2, seed=3) as env:
        frames = [env.reset(), *(env.step(np.zeros(1, np.float32)).frame for _ in range(17))]
    red, green, blue = np.array(frames)[:, 1, 1].T
    assert davis.VIDEO_NAMES[round(red.mean() / 4)] == resolve_mode("distracting_0.05").get_clip_name(1, 3)
    assert abs(blue - 200.0).max() < 4
    assert "".join(str(round(value / 50)) for value in green) in "012344321" * 4


def test_single_frame_video_repeats_its_frame(camera_poses):
    from simgrl_jax.envs.rendering.distractions import generate_ping_pong_indices

    assert list(itertools.islice(generate_ping_pong_indices(1, 0, 1), 5)) == [0] * 5


def test_skybox_matches_six_full_size_faces_and_fast_quality_is_close(videos):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(12, 21, 3), dtype=np.uint8))
    for path in videos.glob("b[em]*/*.jpg"):
        image.resize((427, 240), Image.Resampling.BICUBIC).save(path)
    face = np.asarray(Image.open(videos / "bear/00000.jpg").resize((800, 800), Image.Resampling.BICUBIC))
    with open_environment("finger_spin", "distracting_0.05") as env:
        fast = env.reset()
    with open_environment("finger_spin", "distracting_0.05", quality="stock") as env:
        frame, colors = env.reset(), env.physics.model.mat_rgba.copy()
        pose = env._scene_renderer._distractions.get_camera_pose(0, env._scene_renderer._get_camera_pose())

    stock = import_suite().load("finger", "spin", task_kwargs={"random": 0})
    model, data = stock.physics.model.ptr, stock.physics.data.ptr
    start = model.tex_adr[model.texture("skybox").id]
    model.tex_data[start : start + 6 * face.size] = np.tile(face.ravel(), 6)
    stock.reset()
    model.mat_rgba[:], data.cam_xpos[0], data.cam_xmat[0] = colors, pose.position, pose.rotation.ravel()
    assert model.material("grid").rgba[3] == pytest.approx(0.3)
    assert compute_mean_difference(frame, stock.physics.render(84, 84, camera_id=0)) < 0.05
    assert 0 < compute_mean_difference(frame, fast) < 1
    stock.physics.free()


def test_distractions_do_not_affect_physics_and_are_restored_from_snapshot(videos):
    actions = np.random.default_rng(0).uniform(-1, 1, (6, 6)).astype(np.float32)
    with open_environment("walker_walk", size=8) as baseline:
        baseline.reset(2)
        rewards, stock_colors = (
            [baseline.step(action).reward for action in actions],
            baseline.physics.model.mat_rgba.copy(),
        )
    with (
        open_environment("walker_walk", "distracting_0.3", size=32) as env,
        open_environment("walker_walk", "distracting_0.3", size=32) as other,
    ):
        env.reset()
        env.reset()
        first_colors = env.physics.model.mat_rgba.copy()
        steps = [env.step(action) for action in actions[:3]]
        assert other.restore(json.loads(json.dumps(env.snapshot())))
        np.testing.assert_array_equal(other.render_mask(), env.render_mask())
        steps += [env.step(action) for action in actions[3:]]
        np.testing.assert_equal([other.step(action) for action in actions[3:]], steps[3:])
        colors = env.physics.model.mat_rgba
        assert 0.2 < abs(colors - stock_colors).max() < 0.3001
        # Twelve updates of standard deviation 0.03 x 0.3.
        assert (colors - first_colors)[:, :3].std() == pytest.approx(0.009 * 12**0.5, rel=0.3)
    assert [step.reward for step in steps] == rewards


@pytest.mark.parametrize("is_tracking", [False, True])
def test_camera_walk_reaches_its_bounds_at_limited_speed_and_keeps_its_target(camera_poses, is_tracking):
    intensity, angle, default_position = 0.3, 0.15 * np.pi, np.array([0, -4.0, 1])
    default_rotation = Rotation.from_euler("x", 90, degrees=True).as_matrix()
    walk = camera_poses.CameraRandomWalk(
        camera_poses.CameraPose(default_position, default_rotation),
        np.zeros(3),
        is_tracking,
        intensity,
        np.random.RandomState(0),
    )
    radius, offsets, rolls = np.linalg.norm(default_position), [], []
    for step_index in range(3000):
        walk.step()
        center = np.array([0.01 * step_index, 0, 0])
        position, rotation = walk.get_pose(
            camera_poses.CameraPose(default_position + is_tracking * center, default_rotation), center
        )
        offsets.append(position - is_tracking * center)
        view_direction = default_position + np.array([0, radius, 0]) - offsets[-1]
        np.testing.assert_allclose(-rotation[:, 2], view_direction / np.linalg.norm(view_direction), atol=1e-9)
        rolls.append(Rotation.from_matrix(rotation).as_euler("ZXZ")[2])
    x, y, z = np.transpose(offsets)
    distance = np.linalg.norm(offsets, axis=1)
    for values, bounds in [
        (distance / radius, (0.85, 1.45)),
        (np.arctan2(y, x), (-np.pi / 2 - angle, -np.pi / 2 + angle)),
        (np.arccos(z / distance), (np.arctan(4) - angle, np.pi / 2)),
        (rolls, (-angle, angle)),
    ]:
        assert (np.min(values), np.max(values)) == pytest.approx(bounds)
    assert np.linalg.norm(np.diff(offsets, axis=0), axis=1).max() == pytest.approx(0.1 * intensity * radius, rel=0.01)
    assert abs(np.diff(rolls)).max() == pytest.approx(np.pi * intensity / 50)


@pytest.mark.parametrize("mode", GEOMETRIC_MODES)
def test_hundred_rotations_are_shuffled_once_and_cycled(camera_poses, mode):
    is_easy = mode.endswith("easy")
    corners = np.array([(-6, -6), (6, -6), (6, 12), (-6, 12), (-6, -6)]) / (1.5 if is_easy else 1)
    shifts = np.concatenate([np.linspace(*edge, 25, endpoint=False) for edge in itertools.pairwise(corners)])
    roll_degrees = np.linspace(-180, 180, 100, endpoint=False) / (2 if is_easy else 1)
    angles = np.column_stack([shifts * ("shift" in mode), roll_degrees * ("rotate" in mode)])
    expected = list(Rotation.from_euler("YXZ", angles, degrees=True).as_matrix())
    np.random.RandomState(7).shuffle(expected)
    rotations = [camera_poses.get_episode_rotation(mode, "finger", 7, episode) for episode in range(1, 102)]
    np.testing.assert_allclose(rotations, [*expected, expected[0]], atol=1e-12)


def test_camera_rotation_of_90_degrees_rotates_frame_and_mask():
    episode = 1 + list(np.random.RandomState(0).permutation(100)).index(75)  # +90 degrees
    outputs = []
    for mode in ("train", "rotate_hard"):
        with open_environment("walker_walk", mode) as env:
            env.reset(episode)
            outputs.append((env.step(np.ones(6, np.float32)).frame, env.render_mask(), env.render_mask()))
    (frame, mask, _), (rotated_frame, *rotated_masks) = outputs
    assert (
        compute_mean_difference(np.rot90(frame, -1), rotated_frame)
        < 1.5
        < compute_mean_difference(frame, rotated_frame)
    )
    assert all((np.rot90(mask, -1) != rotated).sum() < 5 for rotated in rotated_masks)


def test_policy_is_evaluated_in_distracting_and_geometric_modes(finished_run_directory, videos):
    baseline, distracting, rotated = evaluate(
        finished_run_directory, ["train", "Distracting-0.1", "rotate_shift_hard"], 2, workers=1
    )
    assert (distracting["mode"], distracting["clips"], rotated["clips"]) == ("distracting_0.1", 4, 0)
    assert distracting["episode_clips"] == [
        resolve_mode("distracting_0.1").get_clip_name(episode, 42) for episode in (1, 2)
    ]
    assert len({row["mean"] for row in (baseline, distracting, rotated)}) == 3 and "success_rate" not in baseline


def test_resets_do_not_leak_memory_descriptors_or_threads(videos, tmp_path, monkeypatch):
    """Set `SIMGRL_TEST_RESETS=1000` for a longer test."""
    # Otherwise glibc retains some freed models, and the worker's memory varies by 10%.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    reset_count = int(os.getenv("SIMGRL_TEST_RESETS", "20"))
    write_video(tmp_path / "clips" / "clip.mp4", np.zeros((3, 8, 8, 3), np.uint8))
    modes = [*map(resolve_mode, ("color_hard", "video_procedural", "distracting_0.1", "rotate_hard"))]
    with EnvPool(find_software_renderer(), 1) as pool:
        worker = psutil.Process(pool.process_ids[0])

        def measure_after_resets(count):
            for _ in range(count):
                pool.reset()
            return worker.memory_info().rss, worker.num_fds(), worker.num_threads()

        for mode in [*modes, resolve_mode("video_hard", tmp_path / "clips")]:
            pool.load(dataclasses.replace(make_test_scene("cartpole_swingup", size=16), mode=mode), [0])
            (memory, *counts), (later_memory, *later_counts) = map(measure_after_resets, (5, reset_count))
            assert later_memory < 1.05 * memory and later_counts == counts, mode.name
