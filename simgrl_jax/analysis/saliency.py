"""`saliency`: measures the TID of saved policies, and optionally writes figures of their attribution."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import jax

from simgrl_jax.analysis.saliency_export import FigureRequest, check_figure_request, export_saliency_figure
from simgrl_jax.analysis.tid_evaluation import make_tid_rows
from simgrl_jax.config.modes import get_default_modes
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.config.tid import DEFAULT_FIGURE_STEP, DEFAULT_RHOS, DEFAULT_TID_EPISODES, parse_rho
from simgrl_jax.distributed.devices import find_devices
from simgrl_jax.distributed.resources import count_cores
from simgrl_jax.envs.modes import Mode, resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal, parse_choice
from simgrl_jax.evaluation.loading import check_rollout_trust, load_policy, restore_policy_critic
from simgrl_jax.evaluation.observation_sampling import sample_common_observations
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.evaluation.recording import VIDEO_FORMATS
from simgrl_jax.evaluation.scores import get_provenance
from simgrl_jax.file_io import Row, expand_path, print_warning
from simgrl_jax.runs.code_identity import check_environment
from simgrl_jax.runs.result_files import format_environment_suffix, get_default_directory, write_result

_MAX_EPISODE_COUNT = 1000
_MAX_RUNS_PER_FIGURE = 12
_RECORD_KEYS = ("step", "task", "preset", "overlay_source", "seed", "frame_size", "action_repeat")  # copied to each row
_OBSERVATION_CACHE_SIZE = 16  # in scenes, which consecutive runs share


def saliency(
    run_dirs: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    modes: Sequence[str] | None = None,
    rhos: Sequence[float | str] = DEFAULT_RHOS,
    episodes: int = DEFAULT_TID_EPISODES,
    *,
    save_results: bool = False,
    pictures: str | os.PathLike[str] | None = None,
    picture_step: int = DEFAULT_FIGURE_STEP,
    film_format: Literal["mp4", "gif"] | None = None,
    workers: int = 0,
    device: str = "auto",
    trust_code: bool = False,
    on_result: Callable[[Row], None] = lambda row: None,
    on_write: Callable[[Path], None] = lambda path: None,
    on_write_error: Callable[[str], None] = print_warning,
) -> list[Row]:
    """Measures the TID of run directories or `policy.npz` files. Returns a row for each run, mode and rho.

    A row's `attribution` is "guided", or "gradient" if the encoder has no guided backpropagation.

    Args:
        modes: By default `train`, and the default test mode of `evaluate`.
        rhos: The masks' quantiles: numbers, or "auto" for the fraction of pixels outside the object.
        episodes: The number of episodes from which observations are sampled. They are the same for every run.
        save_results: Write each row to `saliency/` in its run directory, where a report reads it.
        pictures: The directory for a figure of each mode. It shows an episode of the first run, at the first rho.
        picture_step: The step of that episode that the figure shows, or the last step of a shorter episode.
        film_format: Also write a video of that episode in this format.
        workers: Processes that step and render; 0 is one per core. No result depends on it.
        trust_code: Allow importing the policies' extensions, and the modules that their tasks name.
        on_result: Called with each row, before any figure is written.
        on_write: Called with the path of each figure and video.
        on_write_error: Called with a message for each mode whose figure or video cannot be written.
    """
    run_dirs = [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs
    paths, rhos = list(map(expand_path, run_dirs)), tuple(dict.fromkeys(map(parse_rho, rhos)))
    if not paths or not rhos:
        raise Refusal("Give at least one run and one rho.")
    if not 1 <= episodes <= _MAX_EPISODE_COUNT:
        raise Refusal(f"episodes must be from 1 to {_MAX_EPISODE_COUNT:,}, not {episodes}.")
    if pictures and len(paths) > _MAX_RUNS_PER_FIGURE:
        raise Refusal(
            f"A figure shows at most {_MAX_RUNS_PER_FIGURE} runs, not {len(paths)}. Give fewer, or pass --no-pictures."
        )
    video_format = film_format and parse_choice("film_format", film_format, VIDEO_FORMATS)

    # One policy is in memory at a time, unless they share a figure.
    @functools.lru_cache(_MAX_RUNS_PER_FIGURE if pictures else 1)
    def get_policy(path: Path) -> Policy:
        return _load_policy_with_critic(path, device, trust_code)

    resolve_task_modes = functools.cache(functools.partial(_resolve_modes, modes))
    # Every policy is validated before any result is written.
    for path in paths:
        check_rollout_trust(path, trust_code)
    for path in paths:
        resolve_task_modes(get_policy(path).settings.task)
    first_settings = get_policy(paths[0]).settings
    figure_policies = {path: get_policy(path) for path in paths} if pictures else {}
    if pictures:
        check_figure_request(picture_step, figure_policies)

    rows, environment_keys = [], {}
    with (
        EnvPool(find_renderer(first_settings.renderer), min(workers or count_cores(), episodes)) as pool,
        jax.default_device(find_devices(device)[0]),  # where Brax simulates
    ):
        get_observations = functools.lru_cache(_OBSERVATION_CACHE_SIZE)(
            functools.partial(sample_common_observations, pool)
        )
        for path in paths:
            policy = get_policy(path)
            environment_keys[path] = check_environment(policy.record, path)
            for mode in resolve_task_modes(policy.settings.task):
                observations = get_observations(policy.make_scene(mode), policy.settings.frames, episodes)
                metadata = {"run": str(path), "algorithm": policy.record["algorithm_name"]}
                metadata |= get_provenance(policy, mode) | environment_keys[path]
                metadata |= {key: policy.record[key] for key in _RECORD_KEYS}
                for row in make_tid_rows(policy, observations, rhos, episodes):
                    rows.append({"mode": mode.label} | row | metadata)
                    on_result(rows[-1])
                    if save_results:
                        write_result(get_default_directory(path, "saliency"), rows[-1], lambda path: None)
        if pictures:
            suffix = format_environment_suffix(environment_keys[paths[0]])
            request = FigureRequest(expand_path(pictures), suffix, picture_step, video_format, on_write, on_write_error)
            for mode in resolve_task_modes(first_settings.task):
                export_saliency_figure(request, pool, figure_policies, mode, rhos)
    return rows


def _load_policy_with_critic(path: Path, device: str, trust_code: bool) -> Policy:
    policy = load_policy(path, device, trust_code=trust_code)
    if policy.algorithm.preprocessor:
        raise Refusal(
            f"The policy in {path} has a preprocessor, whose uint8 output is not differentiable. Saliency needs the "
            "gradient with respect to the rendered pixels, so it is not available for this policy."
        )
    return restore_policy_critic(policy, path)


def _resolve_modes(names: Sequence[str] | str | None, task_name: str) -> list[Mode]:
    task = resolve_task(task_name)
    names = [names] if isinstance(names, str) else names or get_default_modes(task)
    modes = list(dict.fromkeys(map(resolve_mode, names)))
    for mode in modes:
        mode.check_applies_to(task)
    return modes
