"""The content of a report, independent of its output format. All strings are unescaped text."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    text: str
    annotation: str = ""  # follows the text in a smaller font
    is_bold: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[Cell]
    rows: list[list[Cell]]
    caption: str = ""
    text_column_count: int = 2  # the leading columns, which hold names; the others hold numbers
    wraps_text: bool = False

    @property
    def has_rule_above(self) -> list[bool]:
        """For each row, whether it is the first of another mode, in a table whose text columns are mode and task."""
        pairs = itertools.pairwise([*self.rows[:1], *self.rows])
        return [self.text_column_count == 2 and previous[0] != row[0] for previous, row in pairs]


class RenderedFigure(NamedTuple):
    name: str  # the stem of its files
    caption: str
    png: bytes
    pdf: bytes


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    figures: Sequence[RenderedFigure] = ()


def escape_unprintable(text: str) -> str:
    """Escapes what a file name may contain and a line of text may not, such as a newline or an undecodable byte."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
