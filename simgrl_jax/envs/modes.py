"""Resolves a mode's name to its background clips. A mode is the training scene or a test-time variation of it."""

import dataclasses
import random
from pathlib import Path

from simgrl_jax.config.modes import (
    DAVIS_VIDEO_COUNTS,
    INTENSITIES,
    KEYED_TEXTURES,
    MODES,
    check_mode_applies,
    get_task_modes,
)
from simgrl_jax.config.tasks import Task
from simgrl_jax.data import clips, davis
from simgrl_jax.data.directories import format_name_list
from simgrl_jax.errors import parse_choice
from simgrl_jax.file_io import expand_path, print_warning

Seed = int | tuple[int, ...]

PROCEDURAL_CLIP_COUNT = 100


@dataclasses.dataclass(frozen=True)
class Mode:
    """A mode whose clips have been located and verified.

    Attributes:
        name: The member of `MODES` that determines the scene.
        label: The name recorded in results. It differs from `name` for custom clips.
        clips: The backgrounds: video files, directories of DAVIS frames, or indices for the procedural generator.
        digest: The SHA-256 of the clips, if they are files.
        clip_directory: The directory of custom clips, which their names are relative to.
    """

    name: str
    label: str
    clips: tuple[Path | int, ...] = dataclasses.field(default=(), repr=False)
    digest: str | None = None
    clip_directory: Path | None = None

    @property
    def clip_count(self) -> int:
        return len(self.clips)

    @property
    def keyed_textures(self) -> tuple[str, ...]:
        """The textures that a clip replaces through the chroma key."""
        return KEYED_TEXTURES.get(self.name, ())

    def applies_to(self, task: Task) -> bool:
        return self.name in get_task_modes(task)

    def check_applies_to(self, task: Task) -> None:
        check_mode_applies(self.name, task)

    def get_background(self, episode: int, seed: Seed = 0) -> Path | int | None:
        """The background clip of `episode`, counted from 1.

        The video modes cycle through their clips from index 1, as DMControl-GB does. The distracting modes sample one.
        """
        if not self.clips:
            return None
        if self.name in INTENSITIES:
            # Of this generator's methods, only `random` is guaranteed to be stable across Python versions.
            return self.clips[int(random.Random(f"{seed} {episode}").random() * len(self.clips))]
        return self.clips[episode % len(self.clips)]

    def get_clip_name(self, episode: int, seed: Seed = 0) -> str | None:
        """The name of the background clip of `episode`, such as "video7.mp4", "bear" or "procedural7"."""
        clip = self.get_background(episode, seed)
        if clip is None:
            return None
        if isinstance(clip, Path):
            return clip.relative_to(self.clip_directory or clip.parent).as_posix()
        return f"procedural{clip}"


def resolve_mode(name: str, videos: Path | None = None) -> Mode:
    """The mode called `name`. Raises `Refusal` if its clips are missing or corrupt.

    Args:
        name: A member of `MODES`, in any case and with '-' or '_'.
        videos: A directory whose clips replace those of a `video_` mode. A warning lists its other files.
            The other modes ignore it.
    """
    name = parse_choice("mode", name, MODES)
    if name in INTENSITIES:
        return Mode(name, name, *davis.find_videos(DAVIS_VIDEO_COUNTS[INTENSITIES[name]], name))
    if name not in KEYED_TEXTURES:
        return Mode(name, name)
    if videos is not None:
        directory = expand_path(videos).absolute()
        paths, ignored = clips.find_custom_clips(directory)
        if ignored:
            print_warning(
                f"{name} ignores {len(ignored)} entries of {directory} that are not videos or cannot be opened: "
                f"{format_name_list(ignored, 100)}."
            )
        return Mode(name, f"{name}_custom", paths, clips.compute_digest(paths), directory)
    if name == "video_procedural":
        return Mode(name, name, tuple(range(PROCEDURAL_CLIP_COUNT)))
    paths = clips.find_benchmark_clips(name)
    return Mode(name, name, paths, clips.compute_digest(paths))
