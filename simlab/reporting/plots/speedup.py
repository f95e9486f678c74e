"""Plots of speedup against what can be chosen: a length, a parameter, a batch size or a drafter."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure

from simlab.core.errors import SimlabError
from simlab.reporting.columns import INTERVAL, RANGE
from simlab.reporting.plots.style import (
    SKY,
    are_whole,
    as_places,
    axes,
    band,
    case_label,
    legend,
    literal,
    log_ticks,
    paper_style,
    plain_line,
    series,
    shortened,
    speedup_label,
)
from simlab.simulation.sweeps.results import (
    CASE,
    drafter_column,
    parameter_column,
    swept_drafter_options,
    swept_parameters,
)

_MOST_BARS = 10
_OTHERS = [key for key in CASE if key != "drafter"]


def _runnable(table: pd.DataFrame) -> pd.DataFrame:
    rows = table[table["role"] != "bound"]
    return rows if len(rows) else table


def by_drafter(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the fastest drafters of a sweep, each under its best policy, with a mark for each trace and profile."""
    rows = _runnable(table)
    ranked = rows.groupby("drafter")["speedup"].max().sort_values(ascending=False, kind="stable")
    leaders = rows.sort_values("speedup", ascending=False, kind="stable").drop_duplicates("drafter_family")["drafter"]
    names = ranked.index[ranked.index.isin(list(dict.fromkeys([*leaders, *ranked.index]))[:_MOST_BARS])]
    ax = axes(ax, f"{speedup_label(rows)}, best policy")
    varying = [key for key in _OTHERS if rows[key].nunique() > 1]
    for index, (case, of_case) in enumerate(rows.groupby(_OTHERS, sort=False)):
        best = of_case.groupby("drafter")["speedup"].max().reindex(names)
        label = literal(case_label(_OTHERS, case, varying), 44)
        ax.plot(best, range(len(names)), label=label, **series(index, linestyle="none"))
    ax.set_yticks(range(len(names)), [literal(name, 34) for name in names], fontsize=6)
    ax.set_ylim(len(names) - 0.5, -0.5)
    plain_line(ax.axvline)
    if varying:
        legend(ax, 1)
    return ax


def by_drafter_option(table: pd.DataFrame, family: str, option: str, ax: Axes | None = None) -> Axes:
    """Draw speedup against one option of a drafter, with its other options and the policy at their best."""
    column = drafter_column(option)
    if column not in table or not (table["drafter_family"] == family).any():
        raise SimlabError(f"The sweep has no drafter '{family}' with several values of {option}.")
    rows = _runnable(table[table["drafter_family"] == family])
    ax = axes(ax, f"{family}: {option}", speedup_label(rows), are_whole(rows[column]))
    varying = [key for key in _OTHERS if rows[key].nunique() > 1]
    for index, (case, of_case) in enumerate(rows.groupby(_OTHERS, sort=False)):
        best = of_case.groupby(column)["speedup"].max()
        ax.plot(as_places(best.index), best, label=literal(case_label(_OTHERS, case, varying), 44), **series(index))
    if varying:
        legend(ax, 1)
    return ax


_MOST_SHAPES = 5
_LONGEST_SHOWN = 16  # The axis reaches this, or twice the longest length at which any policy does best.
_MOST_PANELS = 15
_MOST_NAMED = 3  # Of more dynamic policies than this, only the fastest is named.


def _band(ax: Axes, x: pd.Series, rows: pd.DataFrame, colour: str) -> None:
    """Shade the 95% interval over prompts and dash the ends of the range. With no interval, shade the range."""
    has_interval = INTERVAL[0] in rows and rows[INTERVAL[0]].notna().any()
    band(ax, x, rows, colour, INTERVAL if has_interval else RANGE)
    if has_interval and RANGE[0] in rows and (rows[RANGE[1]] > rows[RANGE[0]]).any():
        ax.plot(x, rows[list(RANGE)], color=colour, linestyle=(0, (4, 2)), linewidth=0.5)


def by_length(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw static lengths as a line in its 95% band, and dynamic policies at their mean lengths.

    It takes `diagnostics.speedup_by_length`. Lengths far beyond the best are left out, as they would crowd the rest.
    """
    real = data[data["role"] != "formula"]
    near_best = real[real["speedup"] >= 0.999 * real.groupby("family")["speedup"].transform("max")]
    data = data[data["length"] <= max(_LONGEST_SHOWN, 2 * near_best.groupby("family")["length"].min().max())]
    ax = axes(ax, "Draft length (mean, for a dynamic policy)", speedup_label(data[data["role"] != "formula"]), True)
    for role, colour, line in (("static", "black", ".-"), ("formula", "0.5", ":")):
        if len(rows := data[data["role"] == role]):
            ax.plot(rows["length"], rows["speedup"], line, color=colour, label=literal(rows["family"].iloc[0]))
            _band(ax, rows["length"], rows, "0.3")
    for row in data[data["role"] == "bound"].itertuples():
        ax.axhline(row.speedup, color="black", linestyle="--", linewidth=0.8, label="oracle (bound)")
    dynamic = data[data["role"] == "dynamic"].sort_values("speedup", ascending=False, kind="stable")
    named = dynamic if len(dynamic) <= _MOST_NAMED else dynamic[:1]
    for index, row in enumerate(named.itertuples()):
        style = series(index, linestyle="none", markersize=4.5, zorder=3)
        ax.plot(row.length, row.speedup, label=literal(row.family, 16), **style)
        if INTERVAL[0] in data:
            ax.vlines(row.length, *(getattr(row, end) for end in INTERVAL), color=style["color"], linewidth=0.7)
    if len(rest := dynamic[len(named) :]):
        ax.plot(rest["length"], rest["speedup"], ".", color=SKY, markersize=3, label="other policies")
    plain_line(ax.axhline, data["speedup"])
    legend(ax)
    return ax


def by_nodes(data: pd.DataFrame, ax: Axes | None = None, what: str = "speedup") -> Axes:
    """Draw a line for chains and for each of the fastest shapes of tree, from `diagnostics.speedup_by_nodes`."""
    ax = axes(ax, "Drafted tokens verified", speedup_label(data) if what == "speedup" else "Tokens a round")
    chains, trees = (data[data["role"] == role].sort_values("nodes") for role in ("static", "tree"))
    ax.plot(chains["nodes"], chains[what], ".-", color="black", label="chain")
    banded = [(chains, "0.3")]
    fastest = trees.groupby("shape")["speedup"].max().nlargest(_MOST_SHAPES).index
    for index, shape in enumerate(data["shape"][data["shape"].isin(fastest)].unique()):
        rows = trees[trees["shape"] == shape]
        ax.plot(rows["nodes"], rows[what], label=literal(shape.replace(",", ", ")), **series(index, markersize=2.5))
        if shape == fastest[0]:
            banded.append((rows, series(index)["color"]))
    log_ticks(ax, [2**power for power in range(int(data["nodes"].max() + 1).bit_length())])
    if what == "speedup":
        plain_line(ax.axhline, data["speedup"])
        for rows, colour in banded:
            _band(ax, rows["nodes"], rows, colour)
    legend(ax, 2)
    return ax


def _family(table: pd.DataFrame, family: str, *parameters: str) -> pd.DataFrame:
    rows = table[table["family"] == family]
    if rows.empty or any(parameter_column(name) not in rows for name in parameters):
        raise SimlabError(f"The sweep has no policy '{family}' with the parameter {' and '.join(parameters)}.")
    return rows


def by_parameter(table: pd.DataFrame, family: str, parameter: str, ax: Axes | None = None) -> Axes:
    """Draw speedup against one parameter of a sweep, with the others at their best.

    There is a line for each trace and profile, and for each of the fastest drafters.
    """
    rows, column = _family(table, family, parameter), parameter_column(parameter)
    ax = axes(ax, f"{shortened(family, 18)}: {shortened(parameter, 26)}", speedup_label(rows), are_whole(rows[column]))
    varying = [key for key in CASE if rows[key].nunique() > 1 and (key != "drafter" or "drafter_family" in rows)]
    if "drafter" in varying:
        rows = rows[rows["drafter"].isin(rows.groupby("drafter")["speedup"].max().nlargest(_MOST_SHAPES).index)]
    for index, (case, of_case) in enumerate(rows.groupby(CASE, sort=False)):
        best = of_case.loc[of_case.groupby(column)["speedup"].idxmax()]
        places, label = as_places(best[column]), case_label(CASE, case, varying) or shortened(family, 26)
        style = series(index, markevery=0.1 if len(best) > 40 else 1)
        ax.plot(places, best["speedup"], label=literal(label, 44), **style)
        _band(ax, places, best, style["color"])
    static = table[table["role"] == "static"]
    if not varying and family != "static" and len(static):
        ax.axhline(static["speedup"].max(), color="black", linestyle="--", linewidth=0.8, label="best static")
    plain_line(ax.axhline, rows.groupby([*CASE, column])["speedup"].max())
    legend(ax, 1 if set(varying) - {"batch_size"} else 3)
    return ax


def _cells(ax: Axes, values: pd.DataFrame, colours: str) -> QuadMesh:
    mesh = ax.pcolormesh(values.to_numpy(float), cmap=colours, edgecolors="face", linewidth=0.1)
    for axis, labels in ((ax.xaxis, values.columns), (ax.yaxis, values.index)):
        places = np.arange(len(labels))[:: -(-len(labels) // 8)]
        axis.set_ticks(
            places + 0.5, [literal(labels[i] if isinstance(labels[i], str) else f"{labels[i]:g}", 14) for i in places]
        )
    return mesh


def heat_map(table: pd.DataFrame, family: str, x: str, y: str, ax: Axes | None = None) -> Axes:
    """Draw speedup against two parameters of a sweep of one trace and profile. A star marks the best."""
    rows = _family(table, family, x, y)
    values = rows.pivot_table(index=parameter_column(y), columns=parameter_column(x), values="speedup", aggfunc="max")
    ax = axes(ax, f"{shortened(family, 18)}: {shortened(x, 26)}", shortened(y, 30))
    bar = ax.figure.colorbar(
        _cells(ax, values, "cividis"), ax.inset_axes((1.03, 0, 0.04, 1)), label=speedup_label(rows)
    )
    bar.solids.set(rasterized=False, edgecolor="face")  # type: ignore[union-attr]
    row, column = np.unravel_index(np.nanargmax(values.to_numpy(float)), values.shape)
    ax.plot(column + 0.5, row + 0.5, "*", color="black", markersize=7)
    return ax


def by_batch_size(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each policy's best speedup at each batch size of a sweep."""
    ax = axes(ax, "Batch size", speedup_label(table))
    keys = [key for key in ("trace", "hardware") if table[key].nunique() > 1]
    keys += ["drafter_family"] if "drafter_family" in table else ["family"]
    for index, (names, rows) in enumerate(table.groupby(keys, sort=False)):
        best = rows.loc[rows.groupby("batch_size")["speedup"].idxmax()]
        ax.plot(best["batch_size"], best["speedup"], label=literal(", ".join(names), 44), **series(index))
        _band(ax, best["batch_size"], best, series(index)["color"])
    log_ticks(ax, sorted(table["batch_size"].unique()))
    plain_line(ax.axhline, table["speedup"])
    legend(ax, 3 if len(keys) == 1 else 1)
    return ax


def sweep_figure(table: pd.DataFrame) -> Figure:
    """Draw a panel for each parameter that a sweep varies. If there are many, leave out caps that vary with others."""
    swept = swept_parameters(table)
    if sum(map(len, swept.values())) > _MOST_PANELS:
        swept = {family: [name for name in names if name != "max"] or names for family, names in swept.items()}
    panels: list[Callable[..., Axes]] = [
        partial(by_parameter, family=family, parameter=name) for family, names in swept.items() for name in names
    ]
    panels += [partial(by_drafter_option, family=family, option=name) for family, name in swept_drafter_options(table)]
    if "drafter_family" in table:
        panels.append(by_drafter)
    if table["batch_size"].nunique() > 1:
        panels.append(by_batch_size)
    if not (count := len(panels)):
        raise SimlabError(
            "Nothing varies in this sweep, so there is nothing to plot. Give a range, as in static:k=1..8."
        )
    columns = min(count, 3)
    rows = -(-count // columns)
    with paper_style():
        figure = Figure((3.3 * columns, 2.5 * rows), layout="constrained")
        for index, panel in enumerate(panels):
            panel(table, ax=figure.add_subplot(rows, columns, index + 1))
    return figure
