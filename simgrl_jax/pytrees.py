"""Names and sizes of a pytree's leaves."""

from typing import Any

import jax


def flatten_with_paths(tree: Any) -> dict[str, Any]:
    """The leaves by their dotted paths, such as `agent.critic.trunk.kernel0`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def count_bytes(tree: Any) -> int:
    """The total size of a tree of arrays or of `jax.ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
