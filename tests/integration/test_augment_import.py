"""The side effects of importing `simgrl_jax.augment`."""

import os
import subprocess
import sys
from pathlib import Path


def test_import_loads_no_heavy_dependency_and_initializes_no_backend():
    script = "import sys, simgrl_jax.augment; print(*{'mujoco', 'OpenGL', 'flax', 'cv2', 'PIL'} & set(sys.modules))"
    environment = {**os.environ, "JAX_PLATFORMS": "absent"}  # Initializing a backend would fail.
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=root, text=True).split() == []
