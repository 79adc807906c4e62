"""The warnings that a run prints before it trains."""

from simgrl_jax.config.resolution import get_default_capacity
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.distributed.resources import count_cores
from simgrl_jax.envs.rendering.renderer import Renderer
from simgrl_jax.training.run_spec import RunSpec


def collect_code_warnings(spec: RunSpec) -> list[str]:
    """A warning for each kind of user code that cannot be compared with what the saved run was trained with."""
    return [
        f"This run has no fingerprint of its {kind}, so a change to the {kind} since it began cannot be detected."
        for kind in spec.record.get("fingerprints", ())
        if spec.saved and kind not in spec.saved.get("fingerprints", ())
    ]


def collect_warnings(spec: RunSpec, renderer: Renderer) -> list[str]:
    settings = spec.settings
    warnings = spec.overlay_source.collect_warnings(settings.overlay_bank)
    if not resolve_task(settings.task).is_benchmark:
        warnings.append(f"{settings.task} is not one of the benchmark's six tasks, so these settings are untuned.")
    if renderer.is_software and spec.mesh.devices[0].platform == "gpu" and settings.renderer == "hardware":
        warnings.append(
            f"This GPU host renders in software, on {count_cores()} cores. To render on the GPU, EGL needs its driver."
        )
    default_capacity = get_default_capacity(settings.steps)
    if settings.replay_capacity < default_capacity and "replay_capacity" not in spec.record["overrides"]:
        warnings.append(
            f"The replay buffer keeps the capacity that this run began with, {settings.replay_capacity:,} transitions. "
            f"A new run, in another --run-dir, would hold {default_capacity:,}."
        )
    if settings.steps <= settings.warmup_steps:
        warnings.append(f"The run ends within its {settings.warmup_steps:,} warm-up steps, so it will learn nothing.")
    if settings.spec.uses_attribution and not hasattr(spec.algorithm.encoder, "encode_guided"):
        warnings.append(f"The encoder has no encode_guided, so {settings.algorithm} uses plain gradients for saliency.")
    return warnings
