"""Resolves a `Config` once, and validates everything that it names before any file is written."""

import dataclasses

from jax.sharding import Mesh

from simgrl_jax.agents.builder import make_algorithm, make_built_in_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.agents.policy_model import fingerprint_policy_code, get_stored_frame_shape
from simgrl_jax.config.identity import get_default_run_path, is_replication
from simgrl_jax.config.resolution import apply_defaults, collect_overrides, resolve_settings
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.console import escape_for_stdout
from simgrl_jax.distributed.devices import find_devices, make_mesh
from simgrl_jax.distributed.hosts import Hosts
from simgrl_jax.envs.modes import Mode, resolve_mode
from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row, expand_path
from simgrl_jax.runs.code_identity import identify_user_code
from simgrl_jax.runs.directory import RunDirectory, get_versions
from simgrl_jax.runs.migrations import FORMAT_VERSION
from simgrl_jax.runs.resume import validate_resume_changes
from simgrl_jax.runs.run_logger import require_tensorboard
from simgrl_jax.training.overlay_bank import OverlaySource, describe_overlay_source, find_overlay_source
from simgrl_jax.user_code.options import resolve_options


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSpec:
    settings: Settings
    algorithm: Algorithm
    directory: RunDirectory
    hosts: Hosts
    mesh: Mesh
    overlay_source: OverlaySource
    modes: list[Mode]
    record: Row  # for `config.json`
    saved: Row | None  # the directory's `config.json`, if the run has started before


def resolve_run_spec(config: Config, hosts: Hosts) -> RunSpec:
    devices = find_devices(config.device or "auto")
    config = resolve_options(config)
    default_preset = "small" if devices[0].platform == "cpu" else "full"
    directory = _find_run_directory(config, default_preset)
    saved = directory.read_record()
    # A run that moves to another device type keeps its preset.
    default_device_count = len(devices) if hosts.count > 1 else 1
    settings = resolve_settings(config, saved["preset"] if saved else default_preset, default_device_count, saved)
    overrides = collect_overrides(config, settings, saved)
    algorithm = make_algorithm(settings)
    _check_run_requirements(settings, algorithm, hosts)
    mesh = make_mesh(devices, settings.devices, hosts.count)
    source = _find_recorded_overlay_source(settings, algorithm, saved)
    modes = [resolve_mode(name) for name in settings.eval_modes]

    photographs = source.photographs
    record = dataclasses.asdict(settings) | {
        "format_version": FORMAT_VERSION,
        "algorithm_name": settings.algorithm_name,
        "overrides": overrides,
        "replication": is_replication(settings) and not source.is_miscounted,
        "device_count": mesh.size,
        "host_count": hosts.count,
        "device_kind": devices[0].device_kind,
        "overlay_source": source.name,
        "overlay_image_count": photographs.count if photographs else settings.overlay_bank if source.size else 0,
        "data_hashes": {"overlay": photographs.digest if photographs else _get_generator_version(source, saved)}
        | {mode.label: mode.digest for mode in modes if mode.digest},
        "versions": get_versions(),
        "changes": [],
    }
    record |= identify_user_code(settings, saved)
    if (policy_fingerprint := fingerprint_policy_code(settings, algorithm)) is not None:
        record["policy_fingerprint"] = policy_fingerprint
    if saved:
        record |= _merge_saved_record(record, saved, directory)
    return RunSpec(
        settings=settings,
        algorithm=algorithm,
        directory=directory,
        hosts=hosts,
        mesh=mesh,
        overlay_source=source,
        modes=modes,
        record=record,
        saved=saved,
    )


def _find_run_directory(config: Config, default_preset: str) -> RunDirectory:
    if config.run_dir:
        return RunDirectory(expand_path(config.run_dir))
    settings = apply_defaults(config, default_preset)
    return RunDirectory(
        get_default_run_path(settings, describe_overlay_source(settings, make_algorithm(settings)).name)
    )


def _check_run_requirements(settings: Settings, algorithm: Algorithm, hosts: Hosts) -> None:
    if settings.num_envs % hosts.count:
        env_count = settings.num_envs + -settings.num_envs % hosts.count
        raise Refusal(f"num_envs {settings.num_envs} is not divisible among {hosts.count} hosts. Use {env_count}.")
    if algorithm.preprocessor and settings.steps < settings.warmup_steps:
        raise Refusal(
            f"steps {settings.steps} ends before warmup_steps {settings.warmup_steps}, where the preprocessor of "
            f"{settings.algorithm_name} is fitted. Raise --steps or lower --warmup-steps."
        )
    if algorithm.preprocessor and settings.eval_tid:
        raise Refusal(
            f"eval_tid needs gradients of pixels, which the preprocessor of {settings.algorithm_name} blocks."
        )
    channels, strong_name = get_stored_frame_shape(settings, algorithm)[-1], settings.components.strong_augmentation
    if (
        channels != 3
        and strong_name not in (None, "rotation")
        and algorithm.strong == make_built_in_algorithm(settings).strong
    ):
        raise Refusal(
            f"The strong augmentation {strong_name} needs RGB frames, but the preprocessor's have {channels} channels. "
            "Extend --algorithm drq, pass --strong-augmentation rotation, or replace the strong augmentation."
        )
    if settings.tensorboard:
        require_tensorboard()


def _find_recorded_overlay_source(settings: Settings, algorithm: Algorithm, saved: Row | None) -> OverlaySource:
    if settings.overlay != "procedural" and describe_overlay_source(settings, algorithm).size:
        print(escape_for_stdout(f"Looking for overlay images in {settings.overlay}."), flush=True)
    source = find_overlay_source(settings, algorithm)
    if saved and source.photographs:
        return dataclasses.replace(
            source, photographs=source.photographs.rescan_for_digest(saved["data_hashes"]["overlay"])
        )
    return source


def _merge_saved_record(record: Row, saved: Row, directory: RunDirectory) -> Row:
    """The keys of a resumed run's record that accumulate. Raises `Refusal` if `record` is another run's."""
    changed = validate_resume_changes(saved, record, directory.path)
    for name in ("versions", "device_kind", "host_count"):
        if saved[name] != record[name]:
            changed[name] = [saved[name], record[name]]
    step = max(directory.list_checkpoint_steps(), default=0)
    return {
        "changes": [*saved["changes"], {"step": step, "changed": changed}] if changed else saved["changes"],
        "data_hashes": saved["data_hashes"] | record["data_hashes"],
    }


def _get_generator_version(source: OverlaySource, saved: Row | None) -> str:
    """Lets a report distinguish the procedural generator's versions. A run keeps the one that it began with."""
    if saved and saved["overlay_source"] == source.name:
        return saved["data_hashes"]["overlay"]
    return "v2-procedural" if source.size else source.name
