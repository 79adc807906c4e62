"""What identifies a run: its default directory, and whether it replicates the paper."""

import re
from pathlib import Path

from simgrl_jax.config.applicability import find_unread_settings
from simgrl_jax.config.resolution import resolve_settings
from simgrl_jax.config.settings import IDENTITY_FIELDS, Settings
from simgrl_jax.config.tasks import resolve_task
from simgrl_jax.config.user_config import Config


def sanitize_name(name: str) -> str:
    """Replaces the characters that are unsafe in a directory name."""
    return re.sub(r"[^\w.]+", "_", name)


def get_default_run_path(settings: Settings, overlay_source: str) -> Path:
    task, overlay = sanitize_name(settings.task), sanitize_name(overlay_source)
    return Path("runs", f"{task}-{settings.algorithm_name}-{settings.preset}-{overlay}-seed{settings.seed}")


def is_replication(settings: Settings) -> bool:
    """Whether every setting that affects learning has its value in the `paper` preset."""
    paper = resolve_settings(Config(task=settings.task, algorithm=settings.algorithm, seed=settings.seed), "paper")
    is_published = resolve_task(settings.task).is_benchmark and not settings.spec.is_interpretation
    compared = set(IDENTITY_FIELDS) - find_unread_settings(settings)
    return is_published and all(getattr(settings, name) == getattr(paper, name) for name in compared)
