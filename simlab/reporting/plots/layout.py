"""Fits a report's figure to each of its sizes, and gives its files.

It measures once, where matplotlib's constrained layout draws the figure again and takes about 45% longer.
"""

import io
from collections.abc import Callable
from functools import cache

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox, ScaledTranslation
from PIL import Image

from simlab.reporting.plots.style import ONE_COLUMN, TWO_COLUMNS, as_bytes, paper_style

_PAD = 0.04  # Like every length here, this is in inches.
_SIZES = {"-1col.pdf": ONE_COLUMN, "-2col.pdf": TWO_COLUMNS, ".png": (4.8, 3.0)}  # The keys end the files' names.
_PAGE_DPI = 250
_PAGE_COLOURS = 128  # With a palette, a picture takes half the bytes.


@cache
def _ruler(dpi: float) -> RendererAgg:
    """Return a renderer that only measures. matplotlib remembers the size of each text that it has measured."""
    return RendererAgg(1, 1, dpi)


def _inside(middle: float, length: float, room: float) -> float:
    """Return the nearest middle at which something of this length stays within the room."""
    return min(max(middle, length / 2 + _PAD), max(room - length / 2 - _PAD, room / 2))


def _with_name(axis: Axis, ax: Axes, renderer: RendererAgg) -> Bbox:
    """Pin the axis's label beside its ticks, which matplotlib would measure again each time that it draws.

    Return the box round the plot, the ticks and the label's depth. The label's length is left out, as it can slide.
    """
    is_x, label, dpi = axis is ax.xaxis, axis.label, ax.figure.dpi
    axis.set_label_coords(0, 0)
    label.set_visible(False)
    box = Bbox.union([ax.bbox, axis.get_tightbbox(renderer) or ax.bbox])
    label.set_visible(True)
    gap = ((ax.bbox.y0 - box.y0) if is_x else (ax.bbox.x0 - box.x0)) / dpi + axis.labelpad / 72
    shift = ScaledTranslation(0 if is_x else -gap, -gap if is_x else 0, ax.figure.dpi_scale_trans)
    axis.set_label_coords(0.5 if is_x else 0, 0 if is_x else 0.5, ax.transAxes + shift)
    if not label.get_text():
        return box
    name = label.get_window_extent(renderer)
    return Bbox([[box.x0, name.y0] if is_x else [name.x0, box.y0], box.p1])


def fit(ax: Axes, size: tuple[float, float]) -> None:
    """Give the figure this size in inches, with margins that hold the labels and the legend above the plot."""
    figure, (width, height), legend = ax.figure, size, ax.get_legend()
    figure.set_size_inches(size)  # type: ignore[union-attr]
    renderer, inches = _ruler(figure.dpi), figure.dpi_scale_trans.inverted()
    key = legend.get_window_extent(renderer).transformed(inches).size if legend else (0, 0)
    ax.set_position((0.15, 0.15, 0.8, 0.8 - key[1] / height))  # This is near enough to fix the ticks.
    boxes = [_with_name(axis, ax, renderer) for axis in (ax.xaxis, ax.yaxis)]
    boxes += filter(None, (one.get_tightbbox(renderer) for one in (*ax.texts, *ax.child_axes) if one.get_in_layout()))
    outer, inner = Bbox.union(boxes).transformed(inches), ax.bbox.transformed(inches)
    left, bottom = inner.x0 - outer.x0 + _PAD, inner.y0 - outer.y0 + _PAD
    right, top = max(outer.x1 - inner.x1, 0.08) + _PAD, max(outer.y1 - inner.y1, 0.04) + _PAD
    across, up = max(width - left - right, width / 5), max(height - bottom - top - key[1], height / 5)
    for panel in figure.axes:
        panel.set_position((left / width, bottom / height, across / width, up / height))
    if legend:
        anchor = _inside(left + across / 2, key[0], width) / width, (bottom + up + top - _PAD) / height
        legend.set_bbox_to_anchor(anchor, figure.transFigure)
    name = ax.xaxis.label.get_window_extent(renderer).transformed(inches)
    ax.xaxis.label.set_x((_inside(left + across / 2, name.width, width) - left) / across)


def _png(figure: Figure) -> bytes:
    (canvas := FigureCanvasAgg(figure)).draw()
    pixels = np.asarray(canvas.buffer_rgba())
    # Most of a figure is long runs of one colour, so the palette is chosen for one pixel of each run.
    flat = pixels.reshape(-1, 4)
    starts = np.flatnonzero(np.append(True, np.diff(flat.view(np.uint32)[:, 0]) != 0))
    runs = Image.fromarray(flat[None, starts, :3]).quantize(_PAGE_COLOURS, Image.Quantize.MAXCOVERAGE)
    small = Image.fromarray(np.repeat(np.asarray(runs)[0], np.diff(starts, append=len(flat))).reshape(pixels.shape[:2]))
    small.putpalette([255 if level > 250 else level for level in runs.getpalette() or ()])  # The paper stays white.
    small.save(content := io.BytesIO(), "png")
    return content.getvalue()


def files_of(draw: Callable[..., Axes], endings: tuple[str, ...], height: float | None) -> dict[str, bytes]:
    """Draw a plot, which takes `ax`, and return its file for each of these endings."""
    files = {}
    with paper_style(), rc_context({"text.hinting": "no_hinting"}):  # Hinting is slow, and does not show at this size.
        figure = Figure(dpi=_PAGE_DPI)
        ax = draw(ax=figure.add_subplot())
        for ending in endings:
            fit(ax, (_SIZES[ending][0], height or _SIZES[ending][1]))
            files[ending] = _png(figure) if ending == ".png" else as_bytes(figure, "pdf")
    return files
