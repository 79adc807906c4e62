"""Loads a policy from `policy.npz`. No code that the file names is imported without `trust_code`."""

import os
from pathlib import Path

from flax import traverse_util

from simgrl_jax.agents.builder import make_algorithm, make_built_in_algorithm
from simgrl_jax.agents.parts import Algorithm
from simgrl_jax.agents.policy_model import fingerprint_policy_code
from simgrl_jax.config.settings import Settings
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.distributed.devices import find_devices
from simgrl_jax.errors import Refusal
from simgrl_jax.evaluation.policy import Policy, make_policy_params
from simgrl_jax.file_io import Row, expand_path
from simgrl_jax.networks.networks import Critic
from simgrl_jax.runs.directory import RunDirectory
from simgrl_jax.runs.migrations import migrate_record, read_stored_settings
from simgrl_jax.runs.policy_file import open_policy_file
from simgrl_jax.runs.resume import describe_fingerprint_changes

_CRITIC_PREFIX = "state.agent.critic."
_TRUST_HINT = "If you trust that module, pass --trust-code (in Python, trust_code=True)."


def load_policy(run_dir: str | os.PathLike[str], device: str = "auto", *, trust_code: bool = False) -> Policy:
    """The policy in a run directory, or in a `policy.npz` by itself. Reads no other file.

    Args:
        trust_code: Allow importing the run's extension. That is necessary only if the extension replaced the encoder,
            the heads, the preprocessor or the frames' size.
    """
    path = _find_policy_file(run_dir)
    with open_policy_file(path) as (record, arrays):
        params = traverse_util.unflatten_dict({name: arrays[name] for name in arrays if name != "record"}, sep=".")
    record, settings = migrate_record(record, path), read_stored_settings(record, path)
    _check_extension_trust(record, run_dir, trust_code)
    return Policy(record, settings, _make_policy_algorithm(record, settings, path), params, find_devices(device)[0])


def check_rollout_trust(run_dir: str | os.PathLike[str], trust_code: bool) -> None:
    """Raises `Refusal` if loading the policy or making its environment imports a module, and `trust_code` is false."""
    path = _find_policy_file(run_dir)
    with open_policy_file(path) as (record, _):
        pass
    _check_extension_trust(migrate_record(record, path), run_dir, trust_code)
    task = resolve_task(record["task"])
    if task.module_name and not trust_code:
        raise Refusal(
            f"The policy in {run_dir} has the task {task.name!r}, which imports the module {task.module_name!r} and "
            f"runs its code. {_TRUST_HINT}"
        )


def restore_policy_critic(policy: Policy, path: Path) -> Policy:
    """The policy that was loaded from `path`. If its file has no critic, that of its step's checkpoint is added."""
    if "critic" in policy.params:
        return policy
    from simgrl_jax.runs.array_store import read_arrays  # Orbax is slow to import

    checkpoint = RunDirectory(path).checkpoints / str(policy.record["step"])
    if not checkpoint.is_dir():
        raise Refusal(
            f"Attribution needs the critic, which the policy in {path} lacks. Pass its run directory, with the "
            f"checkpoint of step {policy.record['step']} in it."
        )
    try:
        arrays = read_arrays(checkpoint)
    except Exception as error:  # Orbax reports a corrupt file as a bare Exception
        raise Refusal(f"Checkpoint {checkpoint} is corrupt, and the policy has no critic of its own.") from error
    stored = {name.removeprefix(_CRITIC_PREFIX): arrays[name] for name in arrays if name.startswith(_CRITIC_PREFIX)}
    params = make_policy_params(Critic(**traverse_util.unflatten_dict(stored, sep=".")), policy.params["actor"])
    return Policy(policy.record, policy.settings, policy.algorithm, params, policy.device)


def _find_policy_file(run_dir: str | os.PathLike[str]) -> Path:
    path = expand_path(run_dir)
    path = RunDirectory(path).policy if path.is_dir() else path
    if not path.exists():
        raise Refusal(f"{path} does not exist. Pass a policy.npz, or a run directory that has saved at least once.")
    return path


def _check_extension_trust(record: Row, run_dir: str | os.PathLike[str], trust_code: bool) -> None:
    if "policy_fingerprint" in record and not trust_code:
        extension = record["extension"]
        raise Refusal(
            f"The policy in {run_dir} needs its extension {extension!r}, which imports the module "
            f"{extension.partition(':')[0]!r} and runs its code. {_TRUST_HINT}"
        )


def _make_policy_algorithm(record: Row, settings: Settings, path: Path) -> Algorithm:
    if (saved := record.get("policy_fingerprint")) is None:
        return make_built_in_algorithm(settings)
    algorithm = make_algorithm(settings)
    current = fingerprint_policy_code(settings, algorithm) or {}
    # A later release may add or rename the fields of its own modules, so those are compared only where both have them.
    names = {name for name in saved | current if "." not in name or (name in saved and name in current)}
    saved, current = ({name: entries[name] for name in entries if name in names} for entries in (saved, current))
    if lines := describe_fingerprint_changes(saved, current):
        header = f"{path} was trained with another version of the networks of {settings.extension}:"
        raise Refusal("\n".join([header, *lines, "Restore that version of the code to load this policy."]))
    return algorithm
