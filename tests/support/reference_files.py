"""Loads the reference values that the authors' PyTorch code computed."""

import os
from pathlib import Path

import numpy as np

REFERENCE_DIRECTORY = Path(os.environ.get("SIMGRL_REFERENCE_DIR") or Path(__file__).parent.parent / "reference")


def load(name):
    with np.load(REFERENCE_DIRECTORY / f"{name}.npz") as file:
        return dict(file)
