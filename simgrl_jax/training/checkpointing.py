"""Converts between a trainer's state and a checkpoint."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from simgrl_jax.errors import Refusal
from simgrl_jax.pytrees import flatten_with_paths
from simgrl_jax.replay.buffer import ReplayBufferState, grow_metadata
from simgrl_jax.runs.checkpoints import Checkpoints
from simgrl_jax.training.trainer import Counters, Trainer

_ACCUMULATOR = "state.metric_accumulator"


def _get_array_tree(trainer: Trainer) -> dict[str, Any]:
    return {"state": trainer.state, "replay": trainer.replay.metadata}


def save_checkpoint(trainer: Trainer, checkpoints: Checkpoints, elapsed_seconds: float) -> None:
    trainer.check_finite()
    host_state = {
        "counters": dataclasses.asdict(trainer.counters),
        "elapsed_seconds": elapsed_seconds,
        "environments": trainer.pool.snapshot(),
        "metric_names": trainer.compiled.metric_names,
    }
    arrays = flatten_with_paths(_get_array_tree(trainer))
    checkpoints.save(trainer.counters.step, host_state, arrays, trainer.replay.frames, trainer.frame_count)


def restore_checkpoint(trainer: Trainer, checkpoints: Checkpoints, warn: Callable[[str], None]) -> float:
    """Loads the newest valid checkpoint, if any, into a new trainer. Returns the elapsed seconds at that checkpoint."""
    if not (checkpoint := checkpoints.read_newest(warn)):
        return 0.0
    manifest, stored = checkpoint
    columns = dict(zip(manifest["metric_names"], stored[_ACCUMULATOR].T, strict=True))
    zeros = np.zeros(2, np.float32)
    stored[_ACCUMULATOR] = np.stack([columns.get(name, zeros) for name in trainer.compiled.metric_names], axis=1)

    tree = _get_array_tree(trainer)
    expected = flatten_with_paths(tree)
    for name, array in expected.items():
        # A checkpoint from before the budget was extended may have a smaller replay buffer.
        if name not in stored or (stored[name].shape != array.shape and not name.startswith("replay.")):
            raise Refusal(
                f"The checkpoint of step {checkpoints.newest_step} has no array {name} of shape {array.shape}. "
                "Restore the code that trained it, or set another --run-dir."
            )
    restored = jax.tree.unflatten(jax.tree.structure(tree), [stored[name] for name in expected])
    restored["replay"] = grow_metadata(restored["replay"], len(tree["replay"].reward))
    restored = jax.device_put(restored, trainer.compiled.replicated)

    trainer.counters, trainer.raw_transitions = Counters(**manifest["counters"]), None
    frames = checkpoints.restore_frames(trainer.replay.frames, trainer.frame_count)
    trainer.state, trainer.replay = restored["state"], ReplayBufferState(frames, restored["replay"])
    trainer.pool.restore(manifest["environments"])
    return manifest["elapsed_seconds"]
