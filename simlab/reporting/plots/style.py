"""One look for all figures. Series differ in marker or dash as well as colour."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.path import Path as Outline
from matplotlib.ticker import MaxNLocator

from simlab.core.errors import one_of
from simlab.core.files import PathLike, atomic
from simlab.core.notes import notify
from simlab.reporting.columns import INTERVAL

_SHIPPED = ("STIXGeneral", "DejaVu Sans")  # Both come with matplotlib. The first looks like a paper's Times.
_CJK = "\u6c49\u9ad4\u3042\ud55c"  # Those two lack these: a simplified and a traditional Han, a kana and a Hangul.
_CJK_BYTES = 10**6  # A font that has thousands of such characters is larger than this, so few fonts need be opened.


@cache
def _characters(family: str) -> frozenset[int]:
    file = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return frozenset(font_manager.get_font(file).get_charmap())


@cache
def families() -> list[str]:
    """Return the font families. Each character is set in the first that has it."""
    fonts = (font for font in font_manager.fontManager.ttflist if Path(font.fname).is_file())
    large = {font.name for font in fonts if font.weight == 400 and Path(font.fname).stat().st_size > _CJK_BYTES}
    names = sorted(name for name in large if "lastresort" not in name.lower().replace(" ", ""))
    found = (next((name for name in names if ord(char) in _characters(name)), None) for char in _CJK)
    return list(dict.fromkeys([*_SHIPPED, *filter(None, found)]))


def _drawable(text: str) -> str:
    """Give each character that no font has by its code point, as the tables do, where it would be drawn as a box."""
    lacking = {char for char in text if not char.isascii() and not any(ord(char) in _characters(n) for n in families())}
    if lacking:
        notify(
            "missing-glyphs",
            f"No installed font has all the characters of '{text}', so a figure gives some by their codes. For "
            f"Chinese, Japanese or Korean, install Noto Sans CJK and delete the font list in "
            f"{matplotlib.get_cachedir()}.",
            text,
        )
    return "".join(f"[U+{ord(char):04X}]" if char in lacking else char for char in text)


ONE_COLUMN, TWO_COLUMNS = (3.3, 2.6), (6.9, 2.9)  # These are a figure's width and height in inches.
# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, YELLOW = "#56B4E9", "#D55E00", "#F0E442"
HARD, EASY = "#7A2E00", "#BFE1F5"
_COLOURS = (BLUE, RED, GREEN, PINK, ORANGE, SKY, "#555555")
_COLUMN_CHARACTERS, _KEY_CHARACTERS = 68, 7  # These are the widths of a legend and of an entry's key.
_DPI = 160
_BOXES_A_PATH = 200  # Each path costs time, but one of over 1,024 points is not snapped to the pixels.
_NEAR_PLAIN = 1.15  # The line of plain decoding is drawn if some speedup lies below this.
_MARKERS = "os^DvP<X>*"
_DASHES = ("-", "--", "-.", ":")
_RC: dict[Any, Any] = {
    "mathtext.fontset": "stix",
    "text.usetex": False,  # `literal` relies on this and the next, whatever the user's settings say.
    "text.parse_math": True,
    "font.size": 9,
    "legend.fontsize": 8,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "hatch.linewidth": 0.5,
    "pdf.fonttype": 42,  # This is TrueType. Publishers refuse the default, Type 3.
    "ps.fonttype": 42,
}


def paper_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_RC | {"font.family": families()})


def axes(ax: Axes | None, xlabel: str = "", ylabel: str = "", whole_x: bool = False) -> Axes:
    """Label and return the given axes, or new ones from pyplot, so that a notebook shows them."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(6.4, 3.8), layout="constrained").add_subplot()
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    if whole_x:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return ax


def shortened(text: object, most: int) -> str:
    """Return the text as one line. A long one loses its middle, as names often differ only at their ends."""
    line, tail = "".join(char if char.isprintable() else " " for char in str(text)), most // 2
    return line if len(line) <= most else line[: most - tail - 1] + "\N{HORIZONTAL ELLIPSIS}" + line[-tail:]


def literal(text: object, most: int = 60) -> str:
    """Escape text so that matplotlib will not read it as mathematics, or hide it from a legend."""
    line = shortened(_drawable(shortened(text, most)), most)
    return (" " if line.startswith("_") else "") + line.replace("$", r"\$")


def as_places(values: Any) -> pd.Series:
    """Return a parameter's values for an axis. Numbers stay as they are, and text becomes a tick's label."""
    return pd.Series(values).map(lambda value: literal(value) if isinstance(value, str) else value)


def series(index: int, **changes: Any) -> dict[str, Any]:
    return {"color": _COLOURS[index % 7], "marker": _MARKERS[index % 10], "linestyle": _DASHES[index % 4]} | changes


def labelled(name: str, data: pd.DataFrame) -> str:
    """Return an axis's label, which says so if some of the figures are bounded or estimated."""
    marks = set(data.get("fidelity", ())) - {"exact"} | set(data.get("pricing", ())) & {"estimated"}
    return f"{name} ({', '.join(sorted(marks))})" if marks else name


def speedup_label(data: pd.DataFrame) -> str:
    return labelled("Speedup", data)


def plain_line(line: Callable[..., Any], speedups: pd.DataFrame | pd.Series | None = None) -> None:
    """Mark a speedup of 1 with `line`, which is an axhline or an axvline, unless all the speedups are well above it."""
    if speedups is None or speedups.min(axis=None) < _NEAR_PLAIN:
        line(1, color="0.6", linewidth=0.6, zorder=0)


def log_ticks(ax: Axes, ticks: list[int]) -> None:
    """Make the x axis logarithmic, with just these ticks."""
    ax.set_xscale("log")
    ax.set_xticks(ticks, [str(tick) for tick in ticks])
    ax.minorticks_off()


def are_whole(values: pd.Series) -> bool:
    return bool(values.map(lambda value: not isinstance(value, str) and value % 1 == 0).all())


def case_label(keys: list[str], case: tuple[object, ...], varying: list[str]) -> str:
    """Join the values of `case` under those of its `keys` that vary within a sweep."""
    pairs = (pair for pair in zip(keys, case) if pair[0] in varying)
    return ", ".join(f"batch {value}" if key == "batch_size" else str(value) for key, value in pairs)


def boxes(ax: Axes, left: Any, width: Any, bottom: Any, height: Any, **style: Any) -> None:
    """Draw many rectangles as one artist of a few paths, which is far faster than one artist for each."""
    x, w, y, h = np.broadcast_arrays(*(np.asarray(values, float) for values in (left, width, bottom, height)))
    corners = np.array([(x, y), (x + w, y), (x + w, y + h), (x, y + h)]).transpose(2, 0, 1)
    parts = (corners[low : low + _BOXES_A_PATH] for low in range(0, len(corners), _BOXES_A_PATH))
    paths = [Outline.make_compound_path_from_polys(part) for part in parts]
    joined = PolyCollection([], **style)
    joined.set_verts_and_codes([path.vertices for path in paths], [path.codes for path in paths])  # type: ignore[misc]
    ax.add_collection(joined)


def band(ax: Axes, x: Any, rows: pd.DataFrame, colour: str, ends: tuple[str, str] = INTERVAL) -> None:
    """Shade between these two columns, if the table has them and they differ."""
    if ends[0] in rows and (rows[ends[1]] > rows[ends[0]]).any():
        ax.fill_between(x, rows[ends[0]], rows[ends[1]], color=colour, alpha=0.15, linewidth=0)


def legend(ax: Axes, columns: int = 3, **entries: Any) -> None:
    """Put the legend above the axes, where it covers no data, in no more columns than fit a paper's column."""
    names = [item.get_label() for item in entries.get("handles", ())] or ax.get_legend_handles_labels()[1]
    if not names:
        return

    def characters(count: int) -> int:
        parts = np.array_split([len(name) + _KEY_CHARACTERS for name in names], count)
        return sum(part.max(initial=0) for part in parts)

    columns = next((count for count in range(columns, 1, -1) if characters(count) <= _COLUMN_CHARACTERS), 1)
    spacing = {"columnspacing": 0.9, "handlelength": 1.8, "handletextpad": 0.4, "labelspacing": 0.25, "borderpad": 0.2}
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, borderaxespad=0.1, **spacing, **entries)


def as_bytes(figure: Figure, kind: str, dpi: int = _DPI) -> bytes:
    """Return a figure as a "png", "pdf" or "svg" file. The same figure gives the same bytes."""
    metadata, content = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(kind), io.BytesIO()
    with paper_style():
        figure.savefig(content, format=kind, dpi=dpi, metadata=metadata)
    return content.getvalue()


def save(figure: Figure, path: PathLike, dpi: int = _DPI) -> None:
    """Write a figure atomically, in the format that its name ends in."""
    kind = one_of("figure format", Path(path).suffix.lower().lstrip("."), ("png", "pdf", "svg"))
    with atomic(path) as scratch:
        scratch.write_bytes(as_bytes(figure, kind, dpi))


def write(draw: Callable[..., Axes], data: Any, path: PathLike) -> None:
    """Draw one of these plots into a file."""
    with paper_style():
        figure = Figure((5.5, 3.2), layout="constrained")
        draw(data, ax=figure.add_subplot())
    save(figure, path)
