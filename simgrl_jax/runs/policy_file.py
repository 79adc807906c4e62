"""Reads `policy.npz` without JAX, and identifies the policy in it."""

import contextlib
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from simgrl_jax.errors import Refusal
from simgrl_jax.file_io import Row

# Besides the parameters, these determine the episodes that a policy is evaluated on and the labels of its results.
_HASHED_KEYS = ("task", "algorithm", "seed", "step", "frame_size", "action_repeat")
_REQUIRED_TYPES = {"task": str, "step": int, "action_size": int}


@contextlib.contextmanager
def open_policy_file(path: Path) -> Iterator[tuple[Row, Mapping[str, np.ndarray]]]:
    """Yields the file's record and its arrays, which are read on access. Raises `Refusal` for an invalid file."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            record = dict(json.loads(str(arrays["record"])))
            # The record is untrusted, and `step` becomes part of file names.
            if any(type(record[key]) is not expected for key, expected in _REQUIRED_TYPES.items()):
                raise TypeError
            yield record, arrays
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Refusal(f"{path} is corrupt, or is not a policy file of simgrl_jax.") from None


def compute_policy_hash(record: Row, arrays: Mapping[str, np.ndarray]) -> str:
    """The SHA-256 that results carry as `policy_hash`. It omits the critic, which not every policy file has."""
    digest = hashlib.sha256(json.dumps([record[key] for key in _HASHED_KEYS]).encode())
    for name in sorted(name for name in arrays if name.startswith(("trunk.", "actor.", "preprocessor."))):
        digest.update(name.encode() + np.asarray(arrays[name]).tobytes())
    return digest.hexdigest()


def read_policy_step(path: Path) -> int | None:
    """The step at which a policy file was written, or None if it is missing or corrupt."""
    with contextlib.suppress(Refusal), open_policy_file(path) as (record, arrays):
        dict(arrays)  # Reading an array verifies its checksum.
        return record["step"]
    return None
