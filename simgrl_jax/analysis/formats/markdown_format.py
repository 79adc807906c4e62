"""A report as Markdown."""

import html
import re
from collections.abc import Sequence

from simgrl_jax.analysis.document import Section, Table, escape_unprintable
from simgrl_jax.analysis.formats.cells import format_cell


def format_markdown(sections: Sequence[Section]) -> str:
    """Figures are links to `figures/`."""
    blocks = []
    for index, section in enumerate(sections):
        blocks += [f"{'##' if index else '#'} {_escape_text(section.title)}", _escape_text(section.text)]
        for table in section.tables:
            heading = f"### {table.title}" if table.title != section.title else ""
            blocks += [heading, _format_table(table), _escape_text(table.caption)]
        for figure in section.figures:
            blocks += [f"![{figure.name}](figures/{figure.name}.png)", _escape_text(figure.caption)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_text(text: str) -> str:
    # An underscore within a word is never emphasis, and task names are more readable without a backslash.
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_unprintable(text))
    return html.escape(text, quote=False)


def _format_table(table: Table) -> str:
    alignments = ["---" if index < table.text_column_count else "---:" for index in range(len(table.header))]
    header, *rows = (
        [format_cell(cell, _escape_text, "**{}**", "{}") for cell in row] for row in [table.header, *table.rows]
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows])
