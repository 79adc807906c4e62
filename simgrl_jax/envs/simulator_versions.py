"""Checks that dm_control, dm_env and MuJoCo are installed in compatible versions, without importing them.

From Python 3.13, dm_control is installed with `--no-deps`, so pip has checked none of its requirements.
"""

import importlib.metadata

from packaging.requirements import Requirement
from packaging.version import Version

from simgrl_jax.errors import Refusal

INSTALL_COMMAND = "pip install --no-deps dm_control dm_env"
PINNED_INSTALL_COMMAND = "pip install --upgrade --no-deps dm_control==1.0.54 dm_env mujoco==4.2.0 mujoco-core==4.2.0"


def check_simulator_versions() -> None:
    """Raises `Refusal`, with the install command, if a package is missing or has an incompatible version."""
    try:
        versions = {name: importlib.metadata.version(name) for name in ("dm_control", "dm_env", "mujoco")}
    except importlib.metadata.PackageNotFoundError as error:
        command = PINNED_INSTALL_COMMAND if error.name == "mujoco" else INSTALL_COMMAND
        raise Refusal(f"The simulator package {error.name} is not installed. Run:\n  {command}") from None
    for requirement in map(Requirement, importlib.metadata.requires("dm_control") or ()):
        name = requirement.name.replace("-", "_")
        if name in versions and not _is_compatible(requirement, Version(versions[name])):
            raise Refusal(
                f"dm_control {versions['dm_control']} was built for {requirement}, and does not support the "
                f"installed {name} {versions[name]}. Run:\n  {PINNED_INSTALL_COMMAND}"
            )


def _is_compatible(requirement: Requirement, installed: Version) -> bool:
    if not requirement.specifier.contains(installed, prereleases=True):
        return False
    # dm_control's bindings are generated from the headers of the MuJoCo release that it declares as its minimum.
    return requirement.name != "mujoco" or all(
        Version(bound.version).release[:2] == installed.release[:2]
        for bound in requirement.specifier
        if bound.operator == ">="
    )
