"""A report as one HTML page."""

import base64
import html
from collections.abc import Sequence

from simgrl_jax.analysis.document import Cell, Section, Table, escape_unprintable
from simgrl_jax.analysis.formats.cells import format_cell

_PAGE_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Results</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 76rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
nav a { margin-right: 1rem; color: #0072b2; }
.scrollable { overflow-x: auto; }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .6rem; text-align: left; vertical-align: top; }
th { border-bottom: 1px solid; vertical-align: bottom; }
th small { display: block; }
td { white-space: nowrap; }
.wrapped td { white-space: normal; font-size: 90%; }
.wrapped td:first-child { overflow-wrap: anywhere; min-width: 12rem; }
.number { text-align: right; }
.ruled td { border-top: 1px solid #bbb; }
tbody tr:hover { background: #f3f6f9; }
small, .caption, figcaption { color: #555; font-weight: normal; }
.caption, figcaption { font-size: 90%; max-width: 60rem; }
figure { margin: 2rem 0; }
img { max-width: 100%; zoom: .62; }  /* rendered larger, for high-density displays */
</style>"""


def format_html(sections: Sequence[Section]) -> str:
    """A self-contained page without scripts. The first section is its introduction."""
    introduction, *body = sections
    links = " ".join(f'<a href="#section{index}">{_escape_text(each.title)}</a>' for index, each in enumerate(body))
    lines = [
        _PAGE_HEAD,
        f"<h1>{_escape_text(introduction.title)}</h1><p>{_escape_text(introduction.text)}</p><nav>{links}</nav>",
    ]
    for index, section in enumerate(body):
        lines.append(f'<h2 id="section{index}">{_escape_text(section.title)}</h2><p>{_escape_text(section.text)}</p>')
        for table in section.tables:
            lines += [f"<h3>{table.title}</h3>" if table.title != section.title else "", *_format_table(table)]
        for figure in section.figures:
            source = f"data:image/png;base64,{base64.b64encode(figure.png).decode()}"
            lines.append(f'<figure><img alt="{figure.name}" src="{source}">')
            lines.append(f"<figcaption>{_escape_text(figure.caption)}</figcaption></figure>")
    return "\n".join([*lines, "</html>", ""])


def _escape_text(text: str) -> str:
    return html.escape(escape_unprintable(text))


def _format_table(table: Table) -> list[str]:
    def format_cells(row: Sequence[Cell], tag: str) -> str:
        return "".join(
            f"<{tag}{' class=number' if index >= table.text_column_count else ''}>"
            f"{format_cell(cell, _escape_text, '<strong>{}</strong>', '<small>{}</small>')}</{tag}>"
            for index, cell in enumerate(row)
        )

    rows = zip(table.rows, table.has_rule_above, strict=True)
    return [
        f"<div class=scrollable><table{' class=wrapped' if table.wraps_text else ''}>",
        f"<thead><tr>{format_cells(table.header, 'th')}</tr></thead><tbody>",
        *(f"<tr{' class=ruled' if has_rule else ''}>{format_cells(row, 'td')}</tr>" for row, has_rule in rows),
        f"</tbody></table></div><p class=caption>{_escape_text(table.caption)}</p>",
    ]
