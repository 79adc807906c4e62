"""Scores a policy. Episode `e` of a mode has the same initial state, colors and clip for every policy of a seed."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np

from simgrl_jax.config.modes import MODES, check_mode_applies, get_default_modes
from simgrl_jax.config.settings import FIELDS
from simgrl_jax.config.tasks import Task, resolve_task
from simgrl_jax.distributed.resources import count_cores
from simgrl_jax.envs.modes import Mode, resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.chroma_key import get_composite_size
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal, parse_choice
from simgrl_jax.evaluation.loading import check_rollout_trust, load_policy
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.evaluation.recording import VIDEO_FORMATS, write_video
from simgrl_jax.evaluation.rollout import (
    EPISODE_BATCH_SIZE,
    EVALUATION_SEED_OFFSET,
    roll_out_episodes,
    split_episodes,
)
from simgrl_jax.file_io import Row, expand_path, print_warning, report_write_error
from simgrl_jax.runs.code_identity import check_environment
from simgrl_jax.runs.result_files import get_video_file_name, write_result

_PROTOCOL_KEYS = ("task", "preset", "overlay_source", "seed", "frame_size", "action_repeat", "render_quality")


class _EpisodeBatch(NamedTuple):
    returns: list[float]
    successes: list[float]  # 1 for an episode that met its goal at any step, else 0; NaN if the task reports none
    frames: list[np.ndarray]  # of the first episode


def get_provenance(policy: Policy, mode: Mode) -> Row:
    """The keys by which a report assigns a row to a policy, and decides which rows are comparable."""
    composite = {"composite_size": get_composite_size(policy.rendered_size)} if mode.keyed_textures else {}
    return {"clips_hash": mode.digest, **composite, "policy_hash": policy.policy_hash}


def evaluate_mode(
    policy: Policy,
    pool: EnvPool,
    mode: Mode,
    episodes: int,
    on_frames: Callable[[list[np.ndarray]], None] = lambda frames: None,
    on_step: Callable[[], None] = lambda: None,
) -> Row:
    """Rolls out episodes 1 to `episodes`, and passes the (H, W, 3) frames of the first to `on_frames`."""
    batch_size, seed = min(episodes, EPISODE_BATCH_SIZE), policy.settings.seed + EVALUATION_SEED_OFFSET
    pool.load(policy.make_scene(mode), [seed] * batch_size)
    returns: list[float] = []
    successes: list[float] = []
    for numbers in split_episodes(episodes, batch_size):
        batch = _run_episodes(policy, pool, numbers, batch_size, on_step)
        returns += batch.returns
        successes += batch.successes
        if numbers[0] == 1:
            on_frames(batch.frames)
    clips = [mode.get_clip_name(episode, seed) for episode in range(1, episodes + 1)] if mode.clip_count else []
    succeeded = [success == 1 for success in successes]
    goals = {} if np.isnan(successes).all() else {"success_rate": float(np.mean(succeeded)), "successes": succeeded}
    return {
        "step": policy.record["step"],
        "mode": mode.label,
        "episodes": episodes,
        "mean": float(np.mean(returns)),
        "std": float(np.std(returns)),
        "returns": returns,
        **goals,
        "clips": mode.clip_count,
        "clips_seen": len(set(clips)),
        "episode_clips": clips,
        **get_provenance(policy, mode),
        "algorithm": policy.settings.algorithm_name,
    } | {name: policy.record[name] for name in _PROTOCOL_KEYS}


def _run_episodes(
    policy: Policy, pool: EnvPool, episodes: range, batch_size: int, on_step: Callable[[], None]
) -> _EpisodeBatch:
    count, first_frames = len(episodes), pool.reset(episodes)
    # A short last batch is padded to `batch_size`, which saves a compilation. A batch of one would round differently
    # from larger ones, and an episode amplifies that into another return.
    padded = np.zeros((max(batch_size, 2), *policy.observation_shape), np.uint8)

    def select_actions(index: int, observations: np.ndarray) -> np.ndarray:
        on_step()
        padded[:count] = observations
        return policy(padded)[:count]

    returns, successes, frames = np.zeros(count), np.full(count, np.nan), [first_frames[0]]
    for step in roll_out_episodes(pool, first_frames, policy.settings.frames, select_actions):
        returns += np.where(step.was_active, step.result.reward, 0)
        successes = np.where(step.was_active, np.fmax(successes, step.result.success), successes)
        if step.was_active[0]:
            frames.append(step.result.frame[0].copy())
    return _EpisodeBatch(returns.tolist(), successes.tolist(), frames)


def evaluate(
    run_dir: str | os.PathLike[str],
    modes: Sequence[str] | None = None,
    episodes: int = 30,
    *,
    videos: str | os.PathLike[str] | None = None,
    output_directory: str | os.PathLike[str] | None = None,
    films: str | os.PathLike[str] | None = None,
    film_format: Literal["mp4", "gif"] = "mp4",
    workers: int = 0,
    device: str = "auto",
    trust_code: bool = False,
    on_result: Callable[[Row], None] = lambda row: None,
    on_write: Callable[[Path], None] = lambda path: None,
    on_write_error: Callable[[str], None] = print_warning,
) -> list[Row]:
    """Scores the policy in a run directory or a `policy.npz`, with the run's settings. Returns a row per mode.

    Args:
        modes: By default `train` and the task's test mode. For most tasks that is `video_hard` if its clips or
            `videos` are present, else `video_procedural`.
        videos: A directory of clips for the video modes, whose results then have another name.
        output_directory: Where to write each row as a JSON file. A report reads those in the run's `scores/`.
        films: Where to write a video of each mode's first episode, as `<mode>-step<step>-<policy hash>`.
        workers: Processes that step and render; 0 is one per core.
        trust_code: Allow importing the policy's extension, and the module that its task names.
        on_result: Called with each row, before its files are written.
        on_write: Called with the path of each JSON file.
        on_write_error: Called with a message for each video that cannot be written. The evaluation continues.
    """
    max_episodes = FIELDS["eval_episodes"].metadata["maximum"]
    if not 1 <= episodes <= max_episodes:
        raise Refusal(f"episodes must be from 1 to {max_episodes:,}, not {episodes}.")
    video_format = parse_choice("film_format", film_format, VIDEO_FORMATS)
    check_rollout_trust(run_dir, trust_code)
    policy = load_policy(run_dir, device, trust_code=trust_code)
    resolved_modes = _resolve_modes(resolve_task(policy.settings.task), modes, expand_path(videos) if videos else None)
    environment_keys = check_environment(policy.record, expand_path(run_dir))
    worker_count, rows = min(workers or count_cores(), episodes, EPISODE_BATCH_SIZE), []
    with (
        EnvPool(find_renderer(policy.settings.renderer), worker_count) as pool,
        jax.default_device(policy.device),  # where Brax simulates
    ):
        for mode in resolved_modes:
            frames: list[np.ndarray] = []
            rows.append(row := evaluate_mode(policy, pool, mode, episodes, frames.extend) | environment_keys)
            on_result(row)
            if output_directory:
                write_result(expand_path(output_directory), row, on_write, hint=" --out sets another directory.")
            if films:
                video_path = expand_path(films) / get_video_file_name(row, video_format)
                with report_write_error(video_path, on_write_error):
                    write_video(video_path, frames)
    return rows


def _resolve_modes(task: Task, modes: Sequence[str] | None, videos: Path | None) -> list[Mode]:
    names = [modes] if isinstance(modes, str) else modes or get_default_modes(task, require_clips=bool(videos))
    for name in names:  # before any mode's data is required
        check_mode_applies(parse_choice("mode", name, MODES), task)
    resolved = list(dict.fromkeys(resolve_mode(name, videos) for name in names))
    if videos and not any(mode.keyed_textures for mode in resolved):
        raise Refusal(f"videos is {videos}, but no mode shows a video. Add video_easy or video_hard to the modes.")
    return resolved
