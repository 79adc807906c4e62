import os

import pytest

# Four virtual devices, so that sharding is tested on any machine. JAX reads this when it is imported.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")


@pytest.fixture(autouse=True, scope="session")
def isolated_directories(tmp_path_factory):
    """Isolates the tests from the user's data sets and caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIMGRL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SIMGRL_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def finished_run_directory(tmp_path_factory, isolated_directories):
    """The directory of an uninterrupted debug run. A test that modifies it must use a copy."""
    import runs

    return runs.train_run(tmp_path_factory.mktemp("runs") / "uninterrupted").run_dir
