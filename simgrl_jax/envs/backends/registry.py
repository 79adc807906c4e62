"""Maps each task family to its simulator backend.

A backend is a module with a `load_environments` function, and an entry in `BACKENDS`. Entries hold import paths,
because some simulators are optional, all are slow to import, and only workers may load OpenGL.
"""

import dataclasses
import importlib.util

from simgrl_jax.config.tasks import Family, Task
from simgrl_jax.errors import Refusal


@dataclasses.dataclass(frozen=True)
class Backend:
    """The import paths of a backend's worker side and parent side.

    Attributes:
        worker_module: The module that a worker imports, which must not import JAX. Its
            `load_environments(requests, exit_stack)` returns an object for each `LoadRequest`, and registers their
            cleanup on `exit_stack`. With the default `batch_class`, each object is an `Environment`.
        batch_class: The "module:class" of the `EnvironmentBatch` that calls those objects from the parent. Only a
            backend that simulates in the parent process needs its own.
        extra: The optional dependency that the backend needs: the name of both the extra and its package.
    """

    worker_module: str
    batch_class: str = "simgrl_jax.envs.batch:WorkerBatch"
    extra: str | None = None


_GYMNASIUM = Backend("simgrl_jax.envs.backends.gymnasium_adapter", extra="gymnasium")
BACKENDS: dict[Family, Backend] = {
    "suite": Backend("simgrl_jax.envs.backends.suite"),
    "robot": Backend("simgrl_jax.envs.backends.robot"),
    "brax": Backend("simgrl_jax.envs.backends.brax_view", "simgrl_jax.envs.backends.brax_batch:BraxBatch", "brax"),
    "gymnasium": _GYMNASIUM,
    "factory": _GYMNASIUM,
}


def get_backend(task: Task) -> Backend:
    """The backend of `task`. Raises `Refusal` if its extra is not installed."""
    backend = BACKENDS[task.family]
    if (extra := backend.extra) and not importlib.util.find_spec(extra):
        raise Refusal(f"{task.name} needs the {extra} extra: pip install '.[{extra}]' in the checkout.")
    return backend
