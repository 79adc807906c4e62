"""A report's rows as CSV."""

import csv
import io
import re
from collections.abc import Sequence

from simgrl_jax.analysis.document import escape_unprintable
from simgrl_jax.file_io import Row


def format_csv(rows: Sequence[Row]) -> str:
    """The keys of the first row are the header."""
    output = io.StringIO()
    csv.writer(output).writerows([*map(list, rows[:1]), *(map(_escape_value, row.values()) for row in rows)])
    return output.getvalue()


def _escape_value(value: object) -> object:
    # A spreadsheet evaluates a field that starts like a formula, even if it is quoted.
    return re.sub(r"^(?=\s*[=+\-@])", "'", escape_unprintable(value)) if isinstance(value, str) else value
