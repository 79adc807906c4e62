"""Cell formatting that the markup formats share."""

from collections.abc import Callable

from simgrl_jax.analysis.document import Cell


def format_cell(cell: Cell, escape: Callable[[str], str], bold_template: str, annotation_template: str) -> str:
    """Each template is markup with {} for the escaped text."""
    text = bold_template.format(escape(cell.text)) if cell.is_bold else escape(cell.text)
    return f"{text} {annotation_template.format(escape(cell.annotation))}" if cell.annotation else text
