"""The scores that the SimGRL paper reports."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple


class PublishedScore(NamedTuple):
    mean: str  # as printed, to preserve the number of decimals
    std: str
    source: str


@functools.cache
def read_published_scores() -> dict[tuple[str, str, str], PublishedScore]:
    """By mode, task and algorithm."""
    with Path(__file__).with_name("published.csv").open(newline="") as file:
        return {
            (row["mode"], row["task"], row["algorithm"]): PublishedScore(row["mean"], row["std"], row["source"])
            for row in csv.DictReader(file)
        }
