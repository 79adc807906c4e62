"""Encodes episodes as videos."""

import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from simgrl_jax.file_io import write_bytes

FRAMES_PER_SECOND = 25
MIN_VIDEO_SIZE = 256
VIDEO_FORMATS = ("mp4", "gif")


def write_video(path: Path, frames: Sequence[np.ndarray]) -> None:
    """Writes (H, W, 3) uint8 frames as a GIF or an MP4, according to the suffix, with nearest-neighbor upscaling."""
    scale = 2 * -(-MIN_VIDEO_SIZE // (2 * len(frames[0])))  # even, because H.264 needs even dimensions
    write_frames(path, (frame.repeat(scale, axis=0).repeat(scale, axis=1) for frame in frames))


def write_frames(path: Path, frames: Iterator[np.ndarray]) -> None:
    """`write_video` without upscaling, for frames of even height and width. Raises `OSError` on failure."""
    # Encoded in memory, because FFmpeg parses a path as a URL and requires it to be UTF-8.
    buffer = io.BytesIO()
    (_encode_gif if path.suffix == ".gif" else _encode_mp4)(buffer, frames)
    write_bytes(path, buffer.getvalue())


def _encode_gif(buffer: io.BytesIO, frames: Iterator[np.ndarray]) -> None:
    images = map(Image.fromarray, frames)
    next(images).save(buffer, "GIF", save_all=True, append_images=images, duration=1000 // FRAMES_PER_SECOND, loop=0)


def _encode_mp4(buffer: io.BytesIO, frames: Iterator[np.ndarray]) -> None:
    """H.264 with 4:2:0 chroma, which browsers play."""
    import av  # slow to import, and most commands write no MP4

    first_frame = next(frames)
    try:
        with av.open(buffer, "w", format="mp4") as container:
            # The conversion from RGB uses the BT.601 matrix. Without the tag, a player may assume BT.709.
            options = {"crf": "18", "preset": "veryfast", "colorspace": "smpte170m"}
            stream = container.add_stream("libx264", FRAMES_PER_SECOND, options)
            codec = stream.codec_context
            codec.height, codec.width, codec.pix_fmt = *first_frame.shape[:2], "yuv420p"
            for frame in itertools.chain([first_frame], frames):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
    except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
        raise OSError(f"H.264 encoding failed ({error!r})") from error
