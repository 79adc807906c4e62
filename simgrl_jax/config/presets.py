"""The presets, each as its differences from the paper's settings."""

from typing import Any

_FAST_SETTINGS: dict[str, Any] = {"overlay": "procedural", "render_quality": "fast", "eval_at_start": False}

PRESETS: dict[str, dict[str, Any]] = {
    "debug": _FAST_SETTINGS
    | {
        "steps": 200,
        "action_repeat": 25,
        "frame_size": 24,
        "num_envs": 2,
        "layers": 2,
        "filters": 8,
        "frame_layers": 1,
        "frame_filters": 4,
        "projection": 16,
        "hidden": 32,
        "batch_size": 8,
        "warmup_steps": 20,
        "warmup_updates": 4,
        "shift": 1,
        "crop_margin": 4,
        "overlay_shift": 1,
        "overlay_bank": 16,
        "overlay_refresh": 100,
        "eval_every": 1000,
        "eval_episodes": 1,
        "final_episodes": 1,
        "log_every": 50,
        "save_every": 100,
    },
    "small": _FAST_SETTINGS
    | {
        "steps": 30_000,
        "frame_size": 48,
        "num_envs": 2,
        "layers": 4,
        "frame_layers": 2,
        "render_quality": "coarse",
        "first_kernel": 3,
        "first_stride": 3,
        "second_stride": 2,
        "blue_gain": 12.0,
        "projection": 50,
        "shared_projection": True,
        "hidden": 256,
        "batch_size": 64,
        "n_step": 3,
        "warmup_steps": 2000,
        "warmup_updates": 500,
        "warmup_hold": 4,
        "warmup_scale": 2.0,
        "shift": 2,
        "crop_margin": 8,
        "overlay_shift": 3,
        "overlay_bank": 2048,
        "overlay_refresh": 4000,
        "eval_episodes": 4,
        "final_episodes": 10,
        "log_every": 500,
        "save_every": 5000,
    },
    "full": _FAST_SETTINGS
    | {
        "precision": "bfloat16",
        "num_envs": 16,
        "overlay_refresh": 4000,
        "eval_every": 50_000,
        "eval_episodes": 10,
        "log_every": 2000,
    },
    "paper": {},
}

# By (preset, task). finger_spin's reward is sparse, so a short run needs a long warm-up to find it. The reward
# follows an action immediately, so a short horizon and a high target rate learn it sooner.
TASK_SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("small", "finger_spin"): {
        "warmup_steps": 5000,
        "warmup_hold": 6,
        "batch_size": 48,
        "n_step": 2,
        "discount": 0.97,
        "initial_temperature": 0.02,
        "head_target_rate": 0.05,
    },
}
