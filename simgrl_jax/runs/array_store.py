"""A checkpoint's arrays by name. This is the only use of Orbax."""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from simgrl_jax.runs.migrations import convert_to_current_names, convert_to_stored_names


def _make_checkpointer() -> ocp.Checkpointer:
    # Every host holds the complete state, so Orbax need not wait for the others.
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    return ocp.Checkpointer(
        ocp.StandardCheckpointHandler(multiprocessing_options=options), multiprocessing_options=options
    )


def write_arrays(checkpoint: Path, arrays: dict[str, np.ndarray]) -> None:
    # Orbax writes to another directory first, because it reports a full disk with a traceback for each array.
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            _make_checkpointer().save(Path(temporary_directory, "arrays"), convert_to_stored_names(arrays))
        except ValueError as error:
            raise OSError(f"Cannot write in {temporary_directory}: {str(error).split(' [')[0]}") from error
        for source in sorted(Path(temporary_directory).rglob("*")):  # copytree would collect an error for each file
            target = checkpoint / source.relative_to(temporary_directory)
            target.mkdir() if source.is_dir() else shutil.copyfile(source, target)


def read_arrays(checkpoint: Path) -> dict[str, np.ndarray]:
    """The arrays of `checkpoints/<step>`, under their current names."""
    checkpointer = _make_checkpointer()
    # Through a symbolic link, because Orbax interprets a user's path as a glob pattern.
    with tempfile.TemporaryDirectory() as temporary_directory:
        (link := Path(temporary_directory, "link")).symlink_to(checkpoint.absolute())
        metadata = checkpointer.metadata(link / "arrays").item_metadata
        templates = {name: np.empty(each.shape, each.dtype) for name, each in metadata.items()}
        return convert_to_current_names(checkpointer.restore(link / "arrays", templates))
