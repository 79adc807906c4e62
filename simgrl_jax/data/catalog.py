"""The data sets that can be fetched: their URLs, sizes and local paths."""

import dataclasses
from pathlib import Path

from simgrl_jax.data.directories import get_data_directory, has_content
from simgrl_jax.errors import parse_choice

DATA_COMMAND = "python -m experiments.data"
_CLIPS_URL = (
    "https://raw.githubusercontent.com/nicklashansen/dmcontrol-generalization-benchmark/"
    "ff9c0aa8d47685ed972414c67f1b7225e37ff85e/src/env/data"
)
_PLACES365_URL = "http://data.csail.mit.edu/places/places365"


@dataclasses.dataclass(frozen=True)
class Archive:
    """A published archive. `member` is the only directory in it that is used."""

    file: str
    sha256: str
    member: str


@dataclasses.dataclass(frozen=True)
class DataSet:
    """Either images in an `archive`, or individually downloaded clips, with their checksums in `clips.tsv`.

    Attributes:
        purpose: The modes or settings that need it.
        size_bytes: The download size, or a lower bound unless `size_is_exact`.
        count: The number of `unit` in a complete copy. A copy may hold more videos than are used.
        base_url: The URL of the directory that holds the archive, or the directory of clips.
        layouts: Its accepted paths, relative to the data directory, in order of preference.
    """

    name: str
    purpose: str
    size_bytes: int
    count: int
    unit: str
    base_url: str
    layouts: tuple[str, ...]
    archive: Archive | None = None
    size_is_exact: bool = True

    @property
    def install_directory(self) -> Path:
        """The directory that `fetch_data_sets` creates."""
        return get_data_directory().absolute() / self.name / (self.archive.member if self.archive else "")

    @property
    def download_size(self) -> str:
        return ("" if self.size_is_exact else "at least ") + format_bytes(self.size_bytes)

    @property
    def fetch_hint(self) -> str:
        return f"`{DATA_COMMAND} fetch {self.name}` downloads it ({self.download_size}), or imports a copy --from PATH."

    def find_directory(self) -> Path | None:
        """The first of `layouts` that is not empty. The copy may be incomplete."""
        return next(
            (path for name in self.layouts if has_content(path := get_data_directory().absolute() / name)), None
        )


# The archives' sizes, checksums and Places365's counts are those that TensorFlow Datasets records.
DATA_SETS = {
    data_set.name: data_set
    for data_set in (
        DataSet(
            "video_easy",
            "the mode video_easy",
            size_bytes=10_544_741 + 4 * 4 * 2**20,  # For four clips, only a lower bound of 4 MiB is known.
            size_is_exact=False,
            count=10,
            unit="clips",
            base_url=_CLIPS_URL,
            layouts=("video_easy",),
        ),
        DataSet(
            "video_hard",
            "the mode video_hard",
            size_bytes=59_694_569,
            count=100,
            unit="clips",
            base_url=_CLIPS_URL,
            layouts=("video_hard",),
        ),
        DataSet(
            "davis",
            "the distracting modes",
            size_bytes=832_766_765,
            count=60,
            unit="videos",
            base_url="https://data.vision.ee.ethz.ch/csergi/share/davis",
            layouts=("davis/DAVIS/JPEGImages/480p",),
            archive=Archive(
                "DAVIS-2017-trainval-480p.zip",
                "e3d0b5b77c3d031b000a19e0e25e3e2cac65d183755601bc2cf066df1a2aa492",
                "DAVIS/JPEGImages/480p",
            ),
        ),
        DataSet(
            "places365",
            "--overlay places365, as in the paper",
            size_bytes=26_103_685_120,
            count=1_803_460,
            unit="images",
            base_url=_PLACES365_URL,
            layouts=("places365/places365_standard/train", "places365/data_256", "places365/train"),
            archive=Archive(
                "train_256_places365standard.tar",
                "0ade5d7d38c682aa0203014a2b99ad3bf608bf1de0f151dc0d80efba54660a0a",
                "data_256",
            ),
        ),
        DataSet(
            "places365_val",
            "--overlay places365_val",
            size_bytes=525_158_400,
            count=36_500,
            unit="images",
            base_url=_PLACES365_URL,
            layouts=("places365_val/val_256", "places365/val_256", "places365/places365_standard/val", "places365/val"),
            archive=Archive(
                "val_256.tar", "24b4e639ef12a0012af525bc4cb443e4ab4aaea8369a1fb009b70e4a4aad5d48", "val_256"
            ),
        ),
    )
}
OVERLAY_SETS = ("places365", "places365_val")


def resolve_data_set(name: str) -> DataSet:
    return DATA_SETS[parse_choice("data set", name, DATA_SETS)]


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"
