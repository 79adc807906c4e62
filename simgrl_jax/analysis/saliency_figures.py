"""Figures of policies' saliency: each frame, its object mask, its attribution and its saliency mask."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from simgrl_jax.analysis.document import RenderedFigure, escape_unprintable
from simgrl_jax.analysis.figures import STYLE, render_figure

# Indexed by mask + 2 * object.
_MASK_COLORS = np.array([(0, 0, 0), (230, 120, 20), (110, 110, 110), (120, 205, 255)], np.uint8)
_MASK_LEGEND = {3: "salient, on the object", 1: "salient, elsewhere", 2: "object, not salient"}
# In inches. A tile is one inch wide.
_LEFT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN, _TILE_GAP, _GROUP_GAP, _ROW_HEIGHT = 0.5, 0.3, 0.25, 0.04, 0.15, 1.42
_VIDEO_DPI = 168  # twice the paper's frame size
_LABEL_COLUMNS, _LABEL_LINES = 20, 3
POLICY_METADATA_KEY = "policy_hashes"


class SaliencyPanel(NamedTuple):
    """One policy's attribution on N observations."""

    label: str
    is_guided: bool  # whether `magnitude` is from guided backpropagation, rather than plain gradients
    frames: np.ndarray  # uint8 (N, T, H, W, 3), cropped to the encoder's input
    objects: np.ndarray  # bool (N, T, H, W)
    magnitude: np.ndarray  # (N, T, H, W)
    mask: np.ndarray  # bool (N, T, H, W)
    frame_scores: np.ndarray  # (N, T)


class _FigureRow(NamedTuple):
    """Two groups of T tiles."""

    panel: SaliencyPanel
    is_scene: bool  # frames and object masks, rather than attribution and saliency masks

    @property
    def frame_count(self) -> int:
        return self.panel.frames.shape[1]

    def render_tiles(self, index: int) -> np.ndarray:
        """uint8 (2 T, H, W, 3), for the observation at `index`."""
        panel, objects = self.panel, self.panel.objects[index]
        if self.is_scene:
            return np.concatenate([panel.frames[index], np.uint8(255) * objects[..., None].repeat(3, axis=-1)])
        # The frames share one scale, so that a frame with low attribution is dark. The quantile ignores outliers.
        normalized = panel.magnitude[index] / (np.quantile(panel.magnitude[index], 0.998) or 1)
        heatmaps = matplotlib.colormaps["inferno"](normalized, bytes=True)[..., :3]
        return np.concatenate([heatmaps, _MASK_COLORS[panel.mask[index] + 2 * objects]])

    def format_headings(self, rho: float | str) -> tuple[str, str]:
        if self.is_scene:
            return "Observation", "True object"
        attribution = "Attribution" if self.panel.is_guided else "Attribution (plain gradients)"
        return attribution, f"Mask, \N{GREEK SMALL LETTER RHO} = {rho}"

    def format_captions(self, index: int | None) -> list[str]:
        """The text below each tile. If `index` is None, the text is valid for every observation."""
        if self.is_scene or index is None:
            return 2 * [f"t \N{MINUS SIGN} {age}" if age else "t" for age in reversed(range(self.frame_count))]
        sums = self.panel.magnitude[index].sum(axis=(1, 2))
        fractions = [f"{fraction:.0%} of the total" for fraction in sums / (sums.sum() or 1)]
        scores = self.panel.frame_scores[index]
        return fractions + ["no object" if np.isnan(score) else f"TID score {score:.2f}" for score in scores]


def _make_rows(panels: Sequence[SaliencyPanel]) -> list[_FigureRow]:
    """A row for each policy, preceded by a row for the scene unless the previous policy has the same frames."""
    rows: list[_FigureRow] = []
    for panel in panels:
        if not rows or not np.array_equal(rows[-1].panel.frames, panel.frames):
            rows.append(_FigureRow(panel, is_scene=True))
        rows.append(_FigureRow(panel, is_scene=False))
    return rows


def _wrap_label(label: str) -> str:
    """A long label keeps its start and its end, which holds the options and the seed that distinguish runs."""
    label, max_length = escape_unprintable(label), _LABEL_COLUMNS * _LABEL_LINES
    if len(lines := textwrap.wrap(label, _LABEL_COLUMNS)) > _LABEL_LINES:
        label = (
            label
            if len(label) <= max_length
            else f"{label[: _LABEL_COLUMNS - 3]}...{label[_LABEL_COLUMNS - max_length :]}"
        )
        lines = re.findall(f".{{1,{_LABEL_COLUMNS}}}", label)
    return "\n".join(lines)


def _make_layout(
    rows: Sequence[_FigureRow], title: str, rho: float | str, index: int | None
) -> tuple[Figure, list[Axes]]:
    """A figure with all its text, and empty axes for each tile."""
    group_width = max(max(row.frame_count for row in rows) * (1 + _TILE_GAP) - _TILE_GAP, 2)
    width = _LEFT_MARGIN + 2 * group_width + _GROUP_GAP + 0.1
    height = _TOP_MARGIN + len(rows) * _ROW_HEIGHT + _BOTTOM_MARGIN
    figure, tile_axes = Figure(figsize=(width, height)), []

    def add_text(x: float, y: float, text: str, **style: object) -> None:
        figure.text(x / width, y / height, text, ha="center", **style)  # type: ignore[arg-type]

    add_text(width / 2, height - 0.2, escape_unprintable(title), weight="bold")
    for row_index, row in enumerate(rows):
        bottom = height - _TOP_MARGIN - row_index * _ROW_HEIGHT - 1.2
        label = "" if row.is_scene else _wrap_label(row.panel.label)
        font_size = 8 if len(label) < _LABEL_COLUMNS else 7
        add_text(_LEFT_MARGIN / 2, bottom + 0.5, label, rotation=90, va="center", size=font_size)
        captions = iter(row.format_captions(index))
        for group_index, heading in enumerate(row.format_headings(rho)):
            left = _LEFT_MARGIN + group_index * (group_width + _GROUP_GAP)
            add_text(left + (row.frame_count * (1 + _TILE_GAP) - _TILE_GAP) / 2, bottom + 1.05, heading)
            for x in left + np.arange(row.frame_count) * (1 + _TILE_GAP):
                tile_axes.append(figure.add_axes((x / width, bottom / height, 1 / width, 1 / height)))
                tile_axes[-1].set_axis_off()
                add_text(x + 0.5, bottom - 0.04, next(captions), va="top", size=7, color="#444444")
    patches = [Patch(color=f"#{_MASK_COLORS[key].tobytes().hex()}", label=text) for key, text in _MASK_LEGEND.items()]
    figure.legend(handles=patches, loc="lower right", ncols=3, fontsize=7, handlelength=0.9)
    return figure, tile_axes


def plot_saliency_figure(
    panels: Sequence[SaliencyPanel], index: int, name: str, title: str, rho: float | str, policy_hashes: str
) -> RenderedFigure:
    """The figure of the observation at `index`. Its PNG stores `policy_hashes` under `POLICY_METADATA_KEY`."""
    rows = _make_rows(panels)
    with matplotlib.style.context(["default", STYLE, {"savefig.dpi": 2 * _VIDEO_DPI}]):
        figure, tile_axes = _make_layout(rows, title, rho, index)
        for axes, tile in zip(tile_axes, (tile for row in rows for tile in row.render_tiles(index)), strict=True):
            axes.imshow(tile, interpolation="none")
        return render_figure(figure, name, title, {POLICY_METADATA_KEY: policy_hashes})


def render_saliency_frames(panels: Sequence[SaliencyPanel], title: str, rho: float | str) -> Iterator[np.ndarray]:
    """The figure of each observation, as a uint8 image of even height and width. The text is rendered once."""
    rows = _make_rows(panels)
    with matplotlib.style.context(["default", STYLE]):
        figure, tile_axes = _make_layout(rows, title, rho, None)
        figure.set_dpi(_VIDEO_DPI)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    corners = [(round(axes.bbox.x0), image.height - round(axes.bbox.y1)) for axes in tile_axes]
    for index in range(len(panels[0].frames)):
        for corner, tile in zip(corners, (tile for row in rows for tile in row.render_tiles(index)), strict=True):
            image.paste(Image.fromarray(tile).resize((_VIDEO_DPI, _VIDEO_DPI), Image.Resampling.NEAREST), corner)
        yield np.array(image)[: image.height // 2 * 2, : image.width // 2 * 2]
