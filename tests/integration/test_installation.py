"""The declared requirements, and the startup check of a simulator that was installed with `--no-deps`."""

import configparser
import importlib.metadata
import re

import pytest
import runs

from simgrl_jax.envs.simulator_versions import PINNED_INSTALL_COMMAND, check_simulator_versions
from simgrl_jax.errors import Refusal

SETUP = configparser.ConfigParser()
SETUP.read(runs.ROOT / "setup.cfg")


@pytest.fixture
def shadow_distribution(tmp_path, monkeypatch):
    """A function that writes a distribution's metadata, which shadows the installed one's."""

    def write_metadata(name, version, *requirements):
        (directory := tmp_path / f"{name}-{version}.dist-info").mkdir()
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requirements)]
        (directory / "METADATA").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(tmp_path)

    return write_metadata


@pytest.mark.parametrize("missing", ["dm_control", "dm_env"])
def test_a_missing_simulator_is_rejected_with_its_install_command(missing, monkeypatch):
    get_version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: get_version(f"{name}_absent" if name == missing else name)
    )
    with pytest.raises(Refusal, match=rf"(?s){missing}.*\n  pip install --no-deps dm_control dm_env$"):
        check_simulator_versions()


@pytest.mark.parametrize("requirement", ["mujoco>=99.0.0", "mujoco>=3.3.7", "dm-env>=99"])
def test_a_dm_control_for_other_versions_is_rejected_before_training(requirement, shadow_distribution, tmp_path):
    shadow_distribution("dm_control", "1.0.99", requirement)
    with pytest.raises(Refusal, match=rf"dm_control 1.0.99 was built for {requirement}, .* installed \w+ \d"):
        runs.train_run(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_later_patch_release_of_mujoco_is_accepted(shadow_distribution):
    shadow_distribution("dm_control", "1.0.99", "mujoco>=7.1.0", "labmaze")
    shadow_distribution("mujoco", "7.1.3")
    check_simulator_versions()


def test_pinned_install_command_matches_declared_versions():
    declared = re.findall(r"^(\S+==[\d.]+)", SETUP["options"]["install_requires"], re.M)
    assert len(declared) == 2 and set(declared) <= set(PINNED_INSTALL_COMMAND.split())


def test_ci_installs_every_extra_but_those_for_accelerators():
    (extras,) = re.findall(r"^scripts/setup (.*)", (runs.ROOT / ".ci" / "run").read_text(), re.M)
    assert set(SETUP["options.extras_require"]) - set(extras.split()) == {"cuda", "cuda12", "tpu"}
