"""Rolls out the episode that a saliency figure shows, and writes the figure and its video."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from simgrl_jax.analysis.labels import format_algorithm_name
from simgrl_jax.analysis.saliency_figures import (
    POLICY_METADATA_KEY,
    SaliencyPanel,
    plot_saliency_figure,
    render_saliency_frames,
)
from simgrl_jax.analysis.tid_evaluation import Rhos, compute_attributions
from simgrl_jax.envs.modes import Mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.errors import Refusal
from simgrl_jax.evaluation.observation_sampling import replay_trace, roll_out_policy
from simgrl_jax.evaluation.policy import Policy
from simgrl_jax.evaluation.recording import write_frames
from simgrl_jax.file_io import report_write_error, write_bytes
from simgrl_jax.runs.result_files import HASH_PREFIX_LENGTH, get_default_directory


@dataclasses.dataclass(frozen=True)
class FigureRequest:
    directory: Path
    name_suffix: str  # follows the mode in file names
    step: int
    video_format: str | None
    on_write: Callable[[Path], None]
    on_write_error: Callable[[str], None]


def check_figure_request(step: int, policies: dict[Path, Policy]) -> None:
    """Raises `Refusal` unless one figure can show all `policies` at `step`."""
    if step < 0:
        raise Refusal(f"picture_step must be at least 0, not {step}.")
    paths_by_task = {
        f"{policy.settings.task} with action repeat {policy.settings.action_repeat}": path
        for path, policy in policies.items()
    }
    if len(paths_by_task) > 1:
        details = ", and ".join(f"{path} is {task}" for task, path in paths_by_task.items())
        raise Refusal(
            f"Runs in one figure must observe the same states, but {details}. Use separate commands, or --no-pictures."
        )


def export_saliency_figure(
    request: FigureRequest, pool: EnvPool, policies: dict[Path, Policy], mode: Mode, rhos: Rhos
) -> None:
    """Writes the attributions of all `policies` on an episode of the first, with masks at the first of `rhos`."""
    first_path, first_policy = next(iter(policies.items()))
    scene = first_policy.make_scene(mode)
    trace = roll_out_policy(pool, scene, first_policy, None if request.video_format else request.step)
    traces, figure_step = {scene: trace}, min(request.step, len(trace.actions))
    steps = range(len(trace.frames)) if request.video_format else [figure_step]
    panels = []
    for label, policy in zip(_make_labels(policies), policies.values(), strict=True):
        if (scene := policy.make_scene(mode)) not in traces:
            traces[scene] = replay_trace(pool, scene, trace)
        result = compute_attributions(policy, traces[scene].get_observations(steps, policy.settings.frames), rhos)
        arrays = result.frames, result.objects, result.magnitude, result.masks[0], result.tids[0].frame_scores
        panels.append(SaliencyPanel(label, policy.networks.has_guided_backpropagation, *arrays))  # type: ignore[arg-type]

    name = mode.label + request.name_suffix + ("-compared" if len(panels) > 1 else "")
    title = f"{first_policy.settings.task}, {mode.label}"
    hashes = " ".join(policy.policy_hash for policy in policies.values())
    figure_title = f"{title}, step {figure_step}"
    figure = plot_saliency_figure(panels, steps.index(figure_step), name, figure_title, rhos[0], hashes)
    with report_write_error(request.directory / f"{name}.*", request.on_write_error):
        default_directory = get_default_directory(first_path, "saliency")
        may_overwrite = len(policies) == 1 and request.directory.resolve() == default_directory.resolve()
        if not (may_overwrite or _claim_figure_path(request.directory / f"{name}.png", figure.png, hashes)):
            name += f"-{hashlib.sha256(hashes.encode()).hexdigest()[:HASH_PREFIX_LENGTH]}"
        for extension, content in (("png", figure.png), ("pdf", figure.pdf)):
            write_bytes(path := request.directory / f"{name}.{extension}", content)
            request.on_write(path)
        if request.video_format:
            path = request.directory / f"{name}.{request.video_format}"
            write_frames(path, render_saliency_frames(panels, title, rhos[0]))
            request.on_write(path)


def _make_labels(policies: dict[Path, Policy]) -> list[str]:
    """The shortest labels that are distinct."""
    names = [
        format_algorithm_name(policy.record["algorithm_name"])
        + (" (interpretation)" if policy.settings.spec.is_interpretation else "")
        for policy in policies.values()
    ]
    candidates = (
        names,
        [f"{name}, seed {policy.settings.seed}" for name, policy in zip(names, policies.values(), strict=True)],
        [path.absolute().name for path in policies],
    )
    return next((labels for labels in candidates if len(set(labels)) == len(labels)), list(map(str, policies)))


def _claim_figure_path(path: Path, png: bytes, policy_hashes: str) -> bool:
    """Creates `path` from `png` unless it exists. Returns whether the figure at `path` shows these policies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)  # atomic, so only one of several concurrent commands succeeds
    except FileExistsError:
        with contextlib.suppress(OSError), Image.open(path) as image:
            return image.info.get(POLICY_METADATA_KEY) == policy_hashes
        return False
    try:
        write_bytes(path, png)
    except OSError:
        path.unlink()
        raise
    return True
