"""A report as a document for pdfLaTeX."""

import re
import unicodedata
from collections.abc import Sequence

from simgrl_jax.analysis.document import Cell, Section, Table, escape_unprintable
from simgrl_jax.analysis.formats.cells import format_cell

_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # At the start of a row, [ and * would be parsed as options of the preceding rule or line break.
    "*": "{*}",
    "±": r"$\pm$",
    "ß": r"\ss{}",
    "\N{EN DASH}": r"\textendash{}",
}
_ACCENT_COMMANDS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_ROWS_PER_PAGE = 40
_WRAPPED_COLUMN_WIDTHS = (0.28, 0.24, 0.09, 0.28)  # of the table of runs, as fractions of the line width
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{array,booktabs,float,graphicx,longtable}
\setlength{\parindent}{0pt}
\begin{document}"""


def format_latex(sections: Sequence[Section]) -> str:
    """A complete document with the tables. Figures are omitted."""
    lines = [_PREAMBLE]
    for section in sections:
        lines += ["", rf"\section*{{{_escape_text(section.title)}}}", _escape_text(section.text)]
        for table in section.tables:
            lines += ["", *_format_table(table)]
    return "\n".join([*lines, r"\end{document}", ""])


def _escape_character(character: str) -> str:
    if character in _ESCAPES or character.isascii():
        return _ESCAPES.get(character, character)
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(accents) == 1 and accents[0] in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}]"  # pdfLaTeX fails on a character that its fonts lack.


def _escape_text(text: str) -> str:
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", escape_unprintable(text))))
    return re.sub(r"-(?=-)", "-{}", escaped)


def _escape_number(text: str) -> str:
    return re.sub(r"^-", "$-$", _escape_text(text))


def _escape_wrapped_text(text: str) -> str:
    return re.sub(r"/|\\_", r"\g<0>\\allowbreak{}", _escape_text(text))


def _format_row(cells: Sequence[Cell], table: Table) -> str:
    escape_name = _escape_wrapped_text if table.wraps_text else _escape_text
    templates = r"{{\bfseries\boldmath {}}}", r"{{\scriptsize {}}}"
    texts = (
        format_cell(cell, escape_name if index < table.text_column_count else _escape_number, *templates)
        for index, cell in enumerate(cells)
    )
    return " & ".join(texts) + r" \\"


def _format_table(table: Table) -> list[str]:
    header = [r"\toprule", _format_row(table.header, table), r"\midrule"]
    rows = [
        (r"\midrule " if has_rule else "") + _format_row(row, table)
        for row, has_rule in zip(table.rows, table.has_rule_above, strict=True)
    ]
    if table.wraps_text:
        columns = "".join(
            rf">{{\raggedright\arraybackslash}}p{{{width}\linewidth}}" for width in _WRAPPED_COLUMN_WIDTHS
        )
        return [
            rf"{{\footnotesize\begin{{longtable}}{{{columns}}}",
            *header,
            r"\endhead",
            *rows,
            r"\bottomrule",
            r"\end{longtable}}",
        ]
    lines = []
    for start in range(0, len(rows), _ROWS_PER_PAGE):
        page_rows = rows[start : start + _ROWS_PER_PAGE]
        lines += [
            r"\begin{table}[H]\centering\small",
            rf"\caption{{{table.title}{', continued.' if start else '. ' + _escape_text(table.caption)}}}\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{('l' * table.text_column_count).ljust(len(table.header), 'r')}}}",
            *header,
            page_rows[0].removeprefix(r"\midrule "),
            *page_rows[1:],
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return lines
