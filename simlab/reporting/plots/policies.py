"""Plots of policies side by side: a row each with its intervals, and which is fastest as the costs change."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.transforms import blended_transform_factory

from simlab.reporting.columns import HEADING_ROWS, INTERVAL, NO_WINNER, NOT_MEASURED, RANGE, case_headings
from simlab.reporting.plots.style import (
    BLUE,
    GREEN,
    RED,
    SKY,
    axes,
    labelled,
    legend,
    literal,
    plain_line,
    speedup_label,
)

_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "static": ("static chain", {"color": "black", "marker": "s"}),
    "dynamic": ("dynamic chain", {"color": BLUE, "marker": "o"}),
    "tree": ("tree", {"color": GREEN, "marker": "^"}),
}


def _rows(ax: Axes, names: list[str], places: list[float] | None = None) -> None:
    ax.set_yticks(places or range(len(names)), names)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def _name(row: pd.Series, bound: str) -> str:
    if row["role"] == "static":
        return literal(row["policy"].replace(":", ", "), 20)
    return literal(f"{row['family']} ({bound})" if row["role"] == "bound" else row["family"], 20)


def methods(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw a row for each policy of `Comparison.methods`, the fastest first.

    The thin line is the speedup's 95% interval. The thick one is that of its ratio to the static length, prompt by
    prompt, on the same scale: it is the one that shows whether a policy differs from static. The pale bar is the
    speedup's range.
    """
    rows = data.sort_values("speedup", ascending=False, kind="stable").reset_index(drop=True)
    ax, static = axes(ax, speedup_label(rows)), rows["speedup"][rows["role"] == "static"]
    if RANGE[0] in rows:
        ax.hlines(rows.index, *(rows[end] for end in RANGE), color="0.88", linewidth=7, zorder=1, label="range")
    if rows[INTERVAL[0]].notna().any():
        ax.hlines(rows.index, *(rows[end] for end in INTERVAL), color="0.45", linewidth=0.7, label="95% interval")
        if len(static) and len(others := rows[rows["role"] != "static"]):
            ends = (others[end] * static.iloc[0] for end in ("over_static_low", "over_static_high"))
            ax.hlines(others.index, *ends, color=SKY, linewidth=4, label="95% interval, paired with static")
    for value in static:
        ax.axvline(value, color="black", linestyle="--", linewidth=0.7)
    marks = (
        (rows["beats_static"], {"marker": "D", "color": RED, "label": "beats static beyond noise"}),
        (~rows["beats_static"] & (rows["role"] != "bound"), {"marker": "o", "color": "black"}),
        (rows["role"] == "bound", {"marker": "o", "color": "black", "markerfacecolor": "white"}),
    )
    for chosen, style in marks:
        if chosen.any():
            ax.plot(rows["speedup"][chosen], rows.index[chosen], linestyle="none", **style)  # type: ignore[arg-type]
    for place, value in enumerate(rows["speedup"]):
        text, edge = f"{value:.2f}\N{MULTIPLICATION SIGN}", ax.get_yaxis_transform()
        ax.annotate(text, (1, place), (3, 0), edge, "offset points", annotation_clip=False, va="center", fontsize=8)
    bound = "chain bound" if rows["role"].eq("tree").any() else "bound"  # A tree may beat the oracle.
    _rows(ax, [_name(row, bound) for _, row in rows.iterrows()])
    ax.grid(axis="y", color="0.93", linewidth=0.5)
    ax.set_axisbelow(True)
    plain_line(ax.axvline, rows[["speedup", INTERVAL[0]]])
    legend(ax, 2)
    return ax


def by_case(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each drafter's best static chain, dynamic chain and tree, from `diagnostics.methods_by_case`.

    The rows are grouped by machine, target and prompts, whose names stand above each group on lines of their own.
    """
    ends = RANGE if RANGE[0] in data else INTERVAL
    ax = axes(ax, f"{speedup_label(data)}, with its {'range' if ends == RANGE else '95% interval'}")
    cases, place = data.drop_duplicates("case"), 0.0
    across = blended_transform_factory(ax.figure.transSubfigure, ax.transData)
    words: dict[str, Any] = {"va": "center", "fontsize": 8, "bbox": {"color": "white", "pad": 1}, "in_layout": False}
    places: dict[str, float] = {}
    for heading, rows in cases.groupby(case_headings(cases), sort=False):
        for line in str(heading).split("\n"):
            ax.text(0.015, place, literal(line), transform=across, **words)
            place += HEADING_ROWS
        places |= {case: place + 0.3 + row for row, case in enumerate(rows["case"])}
        place += len(rows) + 0.2
    kinds = [role for role in _KINDS if data["role"].eq(role).any()]
    for role, shift in zip(kinds, 0.27 * (np.arange(len(kinds)) - (len(kinds) - 1) / 2)):
        rows, (label, style) = data[data["role"] == role], _KINDS[role]
        heights = rows["case"].map(places) + shift
        ax.hlines(heights, *(rows[end] for end in ends), color=style["color"], linewidth=0.7)
        ax.plot(rows["speedup"], heights, linestyle="none", label=label, **style)
    for middle in places.values():
        ax.axhspan(middle - 0.46, middle + 0.46, color="0.94", linewidth=0, zorder=0)
    _rows(ax, [literal(name, 24) for name in cases["drafter"]], cases["case"].map(places).tolist())
    ax.set_ylim(place - 0.45, -0.35)
    plain_line(ax.axvline, data[["speedup", ends[0]]])
    legend(ax)
    return ax


_BLANK_WIDTH = 0.45  # One column of this width stands for all the batch sizes that were not measured.


def _cell_text(row: Any, separator: str) -> str:
    if row.winner == NO_WINNER:
        return "no gain"
    name = row.policy.replace(":", ", ") if row.winner == "static" else row.winner
    return f"{literal(name, 12 if separator.isspace() else 24)}{separator}{row.speedup:.2f}\N{MULTIPLICATION SIGN}"


def winners(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw `diagnostics.winners`: the fastest policy by drafter cost and batch size, with today's cell outlined."""
    known, today = data[data["winner"] != NOT_MEASURED], data[data["today"]] if "today" in data else data[:0]
    ax = axes(ax, labelled("Batch size", known).replace("(", "(speedups "), "Drafter's pass / target's pass")
    if known["drafter_cost"].nunique() == 1:  # A drafter with no model has no pass.
        ax.set_ylabel("Drafter's cost")
    values = known.pivot(index="drafter_cost", columns="batch_size", values="speedup").clip(lower=1)
    rows, columns = values.shape
    darkest = 1 + 2 * max(values.max(axis=None) - 1, 0.1)
    ax.pcolormesh(values.to_numpy(float), cmap="Blues", vmin=1, vmax=darkest, edgecolors="white", linewidth=0.3)

    def corner(row: Any) -> tuple[Any, Any]:
        return values.columns.get_loc(row.batch_size), values.index.get_loc(row.drafter_cost)

    for row in known.itertuples():
        (x, y), text = corner(row), _cell_text(row, "\n" if columns > 1 else ": ")
        ax.text(x + 0.5, y + 0.5, text, ha="center", va="center", fontsize=7 if columns > 1 else 8, linespacing=1)
    for row in today.itertuples():
        ax.add_patch(Rectangle(corner(row), 1, 1, fill=False, edgecolor=RED, linewidth=1.3, clip_on=False, zorder=4))
    ticks = {place + 0.5: str(size) for place, size in enumerate(values.columns)}
    if len(known) < len(data):
        blank = _BLANK_WIDTH * (1 if columns == 1 else 1.7)
        ax.add_patch(Rectangle((columns, 0), blank, rows, facecolor="0.92", edgecolor="white", linewidth=0.3))
        ax.text(columns + blank / 2, rows / 2, "not\nmeasured", ha="center", va="center", fontsize=7.5, color="0.25")
        ticks[columns + blank / 2] = "others"
        ax.set_xlim(0, columns + blank)
    costs = [f"{cost:.3g}\n(today)" if cost in set(today["drafter_cost"]) else f"{cost:.3g}" for cost in values.index]
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_yticks([place + 0.5 for place in range(rows)], costs)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax
