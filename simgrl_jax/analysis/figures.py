"""What all plots share: the style, a grid of panels with legends, and a color for each method."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simgrl_jax.analysis.document import RenderedFigure, escape_unprintable
from simgrl_jax.analysis.run_groups import ComparisonGroup, SeedGroup
from simgrl_jax.config.algorithms import ALGORITHMS

STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1.0,  # fixed, because automatic placement takes as long as rendering the panel
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.4,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.borderaxespad": 0.1,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.6,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "savefig.dpi": 200,
    "text.parse_math": False,  # labels may contain users' strings
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
}
_LEGEND_ROW_HEIGHT, CHARACTER_WIDTH = 0.17, 0.066  # inches


def assign_colors(comparison: ComparisonGroup) -> dict[SeedGroup, str]:
    """An algorithm has the same color in every report. Additional variants take the colors of absent algorithms."""
    names = {method.algorithm_name for method in comparison.methods}
    reserved = {name: spec.color for name, spec in ALGORITHMS.items() if name in names}
    unused = itertools.cycle([spec.color for name, spec in ALGORITHMS.items() if name not in names] or ["#666666"])
    return {method: reserved.pop(method.algorithm_name, "") or next(unused) for method in comparison.methods}


def make_panel_grid(
    titles: Sequence[str],
    *legends: Mapping[str, Artist],
    panel_height: float = 1.5,
    left_margin: float = 0.55,
    bottom_margin: float = 0.45,
) -> tuple[Figure, list[Axes]]:
    """A panel for each title, in rows of up to three that fill a page's width. Sizes are in inches.

    The margins, which hold the axis labels, are fixed because an automatic layout renders the figure several times.
    """
    column_count = _count_columns(len(titles))
    row_count, panel_width = math.ceil(len(titles) / column_count), 1.75 if column_count == 3 else 2.5
    grid_width = left_margin + column_count * (panel_width + 0.55) - 0.4
    width = max([grid_width, *(_estimate_legend_width(legend, len(legend)) for legend in legends)])
    legend_row_counts = [
        next(count for count in itertools.count(1) if _estimate_legend_width(legend, count) <= width)
        for legend in legends
    ]
    legend_heights = (0.08 + _LEGEND_ROW_HEIGHT * count for count in reversed(legend_row_counts))
    *legend_bottoms, grid_bottom = itertools.accumulate(legend_heights, initial=0.0)  # from the lowest legend up
    height = grid_bottom + row_count * (panel_height + bottom_margin + 0.15) + 0.1
    figure = Figure(figsize=(width, height))
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=left_margin / width,
        right=1 - 0.15 / width,
        bottom=(grid_bottom + bottom_margin) / height,
        top=1 - 0.25 / height,
        wspace=0.55 / panel_width,
        hspace=(bottom_margin + 0.15) / panel_height,
    )
    for legend, legend_row_count, bottom in zip(legends, legend_row_counts, reversed(legend_bottoms), strict=True):
        figure.legend(
            list(legend.values()),
            list(map(escape_unprintable, legend)),
            loc="lower center",
            bbox_to_anchor=(0.5, bottom / height),
            ncols=math.ceil(len(legend) / legend_row_count),
        )
    panels = [figure.add_subplot(grid[index], title=escape_unprintable(title)) for index, title in enumerate(titles)]
    return figure, panels


def label_outer_axes(panels: Sequence[Axes], x_label: str, y_label: str) -> None:
    """Sets `x_label` on the lowest panel of each column, and `y_label` on the panels of the first column."""
    column_count = _count_columns(len(panels))
    for index, panel in enumerate(panels):
        panel.set_xlabel(x_label if index + column_count >= len(panels) else "")
        panel.set_ylabel(y_label if index % column_count == 0 else "")


def render_figure(
    figure: Figure, name: str, caption: str, png_metadata: dict[str, str] | None = None
) -> RenderedFigure:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", metadata=png_metadata)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return RenderedFigure(name, caption, png.getvalue(), pdf.getvalue())


def _count_columns(panel_count: int) -> int:
    return 2 if panel_count == 4 else min(3, panel_count)


def _estimate_legend_width(legend: Mapping[str, Artist], row_count: int) -> float:
    return sum(0.42 + CHARACTER_WIDTH * max(map(len, column)) for column in itertools.batched(legend, row_count))
