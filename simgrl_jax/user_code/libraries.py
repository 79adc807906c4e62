"""Distinguishes the files of installed libraries from the user's own code."""

import functools
import site
import sysconfig
from pathlib import Path

from simgrl_jax.processes import get_import_path

_LIBRARY_DIRECTORIES = tuple(
    Path(directory).resolve()
    for directory in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        str(Path(__file__).parent.parent),
    )
)


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether `file` belongs to the standard library, to this package or to an installed distribution."""
    path = Path(file).resolve()
    return (
        file.startswith("<frozen")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))
        or any(map(_has_distributions, path.parents))
    )


@functools.cache
def _has_distributions(directory: Path) -> bool:
    """Whether packages are installed in `directory`, as by `pip install --target` or a cluster's module system."""
    return directory in {Path(entry).resolve() for entry in get_import_path()} and any(directory.glob("*.dist-info"))
