"""Creates a run directory from weights that the authors' PyTorch code trained."""

import dataclasses
import hashlib
import os
from pathlib import Path

from simgrl_jax.agents.builder import make_algorithm
from simgrl_jax.agents.policy_model import make_policy_model
from simgrl_jax.config.identity import sanitize_name
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.user_config import Config
from simgrl_jax.distributed.devices import find_devices
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.envs.pool import EnvPool
from simgrl_jax.envs.rendering.renderer import find_renderer
from simgrl_jax.errors import Refusal
from simgrl_jax.evaluation.policy import Policy, make_policy_params
from simgrl_jax.evaluation.scenes import make_scene
from simgrl_jax.file_io import expand_path, write_json
from simgrl_jax.pytrees import flatten_with_paths
from simgrl_jax.runs.directory import RunDirectory, get_versions
from simgrl_jax.runs.migrations import FORMAT_VERSION
from simgrl_jax.training.weight_files import ConvertedWeights, convert_weights, read_weights

# By the `trunk` setting, an algorithm whose networks are those of the authors' code.
_REFERENCE_ALGORITHMS = {"feature": "simgrl", "image": "svea"}


def import_weights(
    file: str | os.PathLike[str],
    run_dir: str | os.PathLike[str] | None = None,
    *,
    task: str,
    algorithm: str | None = None,
    seed: int = 0,
    steps: int = Settings.steps,
    action_repeat: int | None = None,
) -> Path:
    """Creates a run directory for `evaluate`, `saliency` and `report`, and returns its path. It cannot be resumed.

    Args:
        file: An `.npz` or a tensor-only `.pt`, with the `state_dict`s of `actor` and `critic`.
        run_dir: The directory to create. The default is under ./runs.
        algorithm: The algorithm that trained the weights. The default, `simgrl`, requires a feature-level frame stack.
        steps: The number of agent steps that they were trained for.
        action_repeat: The default is the paper's value for the task.
    """
    path = expand_path(file)
    config = Config(task=task, algorithm=algorithm, seed=seed, steps=steps, action_repeat=action_repeat, eval_modes=())
    weights = convert_weights(read_weights(path), path)
    _check_algorithm(config, "feature" if "frame_layers" in weights.sizes else "image", path)
    settings = resolve_settings(dataclasses.replace(config, **weights.sizes), "paper")
    default_path = Path("runs", f"{sanitize_name(settings.task)}-{settings.algorithm}-imported-seed{settings.seed}")
    directory = RunDirectory(expand_path(run_dir) if run_dir else default_path)
    _check_empty(directory)
    with EnvPool(find_renderer(settings.renderer), 1) as pool:
        action_size = pool.load(make_scene(settings, resolve_mode("train"), settings.frame_size), [0]).action_size
    _check_shapes(weights, settings, action_size, path)

    with path.open("rb") as content:
        origin = {"file": path.name, "sha256": hashlib.file_digest(content, "sha256").hexdigest()}
    record = dataclasses.asdict(settings) | {
        "format_version": FORMAT_VERSION,
        "imported": origin,
        "replication": False,
        "overlay_source": "unknown",
        "data_hashes": {"overlay": "unknown"},
        "versions": get_versions(),
        "changes": [],
        "action_size": action_size,
    }
    params, device = make_policy_params(weights.critic, weights.actor), find_devices("cpu")[0]
    policy = Policy(record | {"step": settings.steps}, settings, make_algorithm(settings), params, device)
    with directory.acquire_lock():
        _check_empty(directory)
        write_json(directory.config, record)
        policy.save(directory.policy)
    return directory.path


def _check_algorithm(config: Config, trunk: str, path: Path) -> None:
    """Raises `Refusal` unless the algorithm of `config` has the authors' networks, with the file's kind of `trunk`.

    The modules are compared, because networks with equal parameter shapes may compute different functions.
    """
    settings = resolve_settings(config, "paper")
    reference_config = dataclasses.replace(config, algorithm=_REFERENCE_ALGORITHMS[settings.components.trunk])
    model, reference = (
        make_policy_model(each, make_algorithm(each), action_size=1)
        for each in (settings, resolve_settings(reference_config, "paper"))
    )
    hint = f"Set --algorithm to the one that trained it, such as {_REFERENCE_ALGORITHMS[trunk]}."
    if (model.networks, model.preprocessor) != (reference.networks, reference.preprocessor):
        raise Refusal(
            f"Cannot import {path} as {settings.algorithm}, whose networks differ from those of the SimGRL authors' "
            f"code. {hint}"
        )
    if settings.components.trunk != trunk:
        raise Refusal(f"{path} has the {trunk}-level frame stack, which {settings.algorithm} does not use. {hint}")


def _check_empty(directory: RunDirectory) -> None:
    if directory.read_record():
        raise Refusal(f"{directory.path} already holds a run. Choose another run directory.")


def _check_shapes(weights: ConvertedWeights, settings: Settings, action_size: int, path: Path) -> None:
    templates = make_policy_model(settings, make_algorithm(settings), action_size).networks.get_shapes()
    actual, expected = (
        {name: leaf.shape for name, leaf in flatten_with_paths({"critic": critic, "actor": actor}).items()}
        for critic, actor in ((weights.critic, weights.actor), templates)
    )
    (output_count,) = actual.get("actor.perceptron.linear2.bias", (2 * action_size,))
    if output_count != 2 * action_size:
        raise Refusal(
            f"{path} outputs {output_count // 2} actions, but {settings.task} takes {action_size}. Check --task."
        )
    for name in sorted(actual.keys() | expected.keys()):
        if actual.get(name) != expected.get(name):
            raise Refusal(
                f"{path} does not match the networks at {settings.frame_size} px: {name} has shape "
                f"{actual.get(name)}, not {expected.get(name)}."
            )
