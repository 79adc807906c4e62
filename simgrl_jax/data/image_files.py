"""The image formats that are read, and their decoding to upright RGB."""

import dataclasses
import functools
import math
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin

MAX_PIXELS = 64_000_000  # A decoded image takes 4 bytes per pixel.
BACKGROUND_COLOR = (128, 128, 128)  # Transparent pixels are composited over it.

_BASIC_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|BM|GIF8|II|MM|RIFF")
_PREFIX_BYTES = 16  # The length of the prefix that Pillow identifies a format by.
# Pillow identifies these without decoding them, or runs an external program (EPS), or opens embedded files (IPTC).
_EXCLUDED_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")


@dataclasses.dataclass(frozen=True)
class ImageFormats:
    """Pillow's `names` of the formats to decode, and the lower-case `suffixes` of the files to try them on."""

    names: tuple[str, ...]
    suffixes: tuple[str, ...]

    def matches_signature(self, path: str, header: bytes) -> bool:
        """Whether the file at `path`, whose first bytes are `header`, has an image signature."""
        if _BASIC_SIGNATURE.match(header):
            return True
        if len(header) < _PREFIX_BYTES:
            return False
        suffix_format = Image.EXTENSION.get(Path(path).suffix.lower())
        # A format without a signature, such as TGA, has only its suffix.
        return any(
            accept(header[:_PREFIX_BYTES]) if (accept := Image.OPEN[name][1]) else name == suffix_format
            for name in self.names
            if name not in BASIC_FORMATS.names
        )


# Stored runs recorded digests over exactly these, so they must not change.
BASIC_FORMATS = ImageFormats(
    ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP"), (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
)


@functools.cache
def load_all_formats() -> ImageFormats:
    """Loads the plugins of Pillow and pillow-heif, and returns every format that they decode."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    extensions = Image.registered_extensions()
    additional = set(extensions.values()).intersection(Image.OPEN).difference(BASIC_FORMATS.names, _EXCLUDED_FORMATS)
    names = (*BASIC_FORMATS.names, *sorted(additional))
    # The JPEG plugin opens MPO files.
    return ImageFormats(names, tuple(sorted(suffix for suffix, name in extensions.items() if name in (*names, "MPO"))))


def decode_image(path: Path, min_size: float, formats: ImageFormats = BASIC_FORMATS) -> Image.Image:
    """Returns the image as upright 8-bit RGB. A JPEG is downscaled, but not below `min_size` pixels per side.

    Propagates Pillow's exception for a corrupt file. Raises `ValueError` for more than `MAX_PIXELS`.
    """
    with Image.open(path, formats=formats.names) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is more than {MAX_PIXELS:,} pixels")
        if isinstance(file, JpegImagePlugin.JpegImageFile):  # A HEIF draft is a thumbnail, which can hide corruption.
            file.draft(None, (math.ceil(min_size),) * 2)
        ImageOps.exif_transpose(file, in_place=True)
        return _convert_to_rgb(file)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        max_value = 1 if image.mode == "F" else 65535
        gray = np.nan_to_num(np.asarray(image, np.float32)).clip(0, max_value) * (255 / max_value)
        image = Image.fromarray(gray.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND_COLOR), image.convert("RGBA"))
    return image.convert("RGB")
