"""Plots of times: where they go, and how predictions compare with measurements."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simlab.core.errors import SimlabError
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import FIGURE, HIGH, LOW, WIDTHS, Conditions, TargetPasses
from simlab.reporting.plots.style import (
    BLUE,
    HARD,
    ORANGE,
    SKY,
    YELLOW,
    axes,
    legend,
    literal,
    paper_style,
    plain_line,
    series,
)

_FILLS = ((BLUE, ""), (ORANGE, "/////"), (SKY, "-----"), (YELLOW, "xxxxx"))


def _stack(ax: Axes, data: pd.DataFrame, parts: dict[str, str]) -> None:
    left, places = np.zeros(len(data)), np.arange(len(data))
    for (column, label), (colour, hatch) in zip(parts.items(), _FILLS):
        values = data[column].clip(lower=0).to_numpy()
        ax.barh(places, values, 0.7, left, color=colour, hatch=hatch, edgecolor="black", linewidth=0.3, label=label)
        left = left + values
    ax.set_yticks(places, [literal("oracle (bound)" if name == "oracle" else name, 16) for name in data["family"]])
    ax.set(ylim=(len(data) - 0.5, -0.5), xlim=(0, 1.04 * left.max()))


def time_split(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the drafting, verifying and overhead in a token's time, from `diagnostics.time_split`."""
    ax, plain_ms = axes(ax, "Milliseconds a token"), data["plain_ms"].iloc[0]
    _stack(ax, data, {"verifying_ms": "verifying", "drafting_ms": "drafting", "overhead_ms": "overhead"})
    ax.axvline(plain_ms, color="black", linestyle="--", linewidth=0.8, label="plain decoding")
    ax.set_xlim(0, max(ax.get_xlim()[1], 1.04 * plain_ms))
    legend(ax, 2)
    return ax


def losses(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the speedup reached and where the rest of the ideal went, from `diagnostics.speedup_losses`."""
    ax = axes(ax, "Speedup, and what was lost of the ideal")
    lost = {column: column.replace("_", " ") for column in ("rejected_drafts", "verify_width", "overhead")}
    _stack(ax, data, {"speedup": "reached"} | lost)
    legend(ax, 2)
    return ax


def timeline(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw when each of two devices works, from `diagnostics.timeline`."""
    ax = axes(ax, "Milliseconds (numbers: tokens accepted in the turn)")
    for level, (column, colour) in enumerate((("drafter_ms", ORANGE), ("target_ms", SKY))):
        bars = list(zip(data["start_ms"], data[column]))
        ax.broken_barh(bars, (level - 0.3, 0.6), facecolor=colour, edgecolor="black", linewidth=0.5)
    for row in data.itertuples():
        ax.text(row.start_ms + row.target_ms / 2, 1, str(row.accepted), ha="center", va="center", fontsize=7)
    ax.set_yticks([0, 1], ["drafter", "target"])
    ax.set_xlim(left=0)
    return ax


def verify_curve(profile: Profile, ax: Axes | None = None, widest: int = 32) -> Axes:
    """Draw the time of the target's pass against the tokens that each request has in it, with its range."""
    is_estimated = profile.basis == "estimated" or profile.verify_estimated
    ax = axes(ax, "Tokens in the pass (whiskers are the range)", f"Milliseconds{' (estimated)' * is_estimated}", True)
    curves = {1: profile, **{size: level for size, level in profile.batch.items() if level.verify_ms}}
    for index, (size, level) in enumerate(curves.items()):
        widths = np.array(sorted({1, *(width for width in level.verify_ms if width <= min(widest, len(WIDTHS)))}))
        step = TargetPasses(profile, Conditions(size), {}).step()
        ranged_ms = step.plain_ms[:, None] + step.added_ms[:, widths - 1]
        whiskers_ms = abs(ranged_ms[[LOW, HIGH]] - ranged_ms[FIGURE])
        label = f"batch {size}" if len(curves) > 1 else "target"
        ax.errorbar(widths, level.verify(widths), whiskers_ms, label=label, **series(index))
    ax.axhline(profile.target_ms, color="0.4", linestyle=":", label="flat formula")
    if profile.draft_ms is not None:
        ax.axhline(profile.draft_ms, color="black", linestyle="--", linewidth=0.8, label="drafter's pass")
    ax.set_ylim(bottom=0)
    legend(ax)
    return ax


def validation(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw predicted beside measured speedups, from the result of `simlab.validate`."""
    ax, places = axes(ax, "Speedup"), np.arange(len(table))
    noise = table["measured_speedup"] * table["noise"]
    ax.barh(places, table["measured_speedup"], 0.6, xerr=noise, color=SKY, error_kw={"lw": 0.8}, label="measured")
    ax.plot(table["predicted_speedup"], places, "D", color="black", label="predicted")
    ax.plot(table["flat_speedup"], places, "x", color=HARD, markersize=5, label="flat formula")
    plain_line(ax.axvline)
    ax.set_yticks(places, [literal(spec, 40) for spec in table["policy"]])
    ax.invert_yaxis()
    legend(ax)
    return ax


def measured_figure(table: pd.DataFrame, title: str, footnote: str) -> Figure:
    """Draw a pair of bars for each setting of the demo's measured.csv, in a figure that can stand alone."""
    places, whiskers = np.arange(len(table)), table["measured_speedup"] * table["noise"]
    bars = (
        (table["predicted_speedup"], None, -0.19, BLUE, "predicted by replay"),
        (table["measured_speedup"], whiskers, 0.19, ORANGE, "measured"),
    )
    with paper_style():
        figure = Figure((6.4, 1.3 + 0.45 * len(table)), layout="constrained")
        ax = axes(figure.add_subplot(), "Speedup over plain decoding")
        for values, errors, shift, colour, label in bars:
            drawn = ax.barh(places + shift, values, 0.36, xerr=errors, color=colour, error_kw={"lw": 0.8}, label=label)
            ax.bar_label(drawn, [f"{value:.2f}\N{MULTIPLICATION SIGN}" for value in values], padding=3)
        ax.axvline(1, color="black", linestyle="--", linewidth=0.8, label="plain decoding")
        names = [
            literal(name).replace(", n-max", ",\nn-max", "(" not in name).replace(" (", "\n(")
            for name in table["setting"]
        ]
        ax.set_yticks(places, names, fontsize=9, linespacing=1)
        ax.tick_params(axis="y", length=0)
        ax.margins(x=0.1)
        ax.invert_yaxis()
        legend(ax, handles=[*ax.containers[:1], ax.containers[-1], ax.lines[-1]], fontsize=9)
        figure.suptitle(literal(title, 100), fontsize=11)
        figure.supxlabel(literal(footnote, 120), fontsize=8, color="0.3")
    return figure


def advised(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each setting's speedup by draft length, with its range and its runs, from `Advice.by_setting`.

    Where nothing was timed, it draws the tokens a round.
    """
    if data[["speedup", "tokens_per_round"]].isna().all(axis=None):
        raise SimlabError("This advice has no figures to draw.")
    timed = data["speedup"].notna().any()
    column, name = ("speedup", "Speedup") if timed else ("tokens_per_round", "Tokens a round")
    ax, data = axes(ax, "Draft length", f"{name} (estimated)", True), data.dropna(subset=column)
    varying = [key for key in ("case", "setting") if data[key].nunique() > 1]
    groups = data.groupby(["case", "setting"], sort=False)
    for index, (_, rows) in enumerate(groups):
        names = [rows[key].iloc[0] or ("fixed length" if key == "setting" else "no group") for key in varying]
        label = literal(", ".join(names), 32)
        # Where only the runs' speeds are known, nothing is known between them.
        line = "none" if rows["tokens_per_round"].isna().all() else series(index)["linestyle"]
        style = series(index, markersize=5, linestyle=line, markevery=rows["measured"].tolist())
        ax.plot(rows["k"], rows[column], label=label, **style)
        if timed:
            shade = {"color": style["color"], "alpha": 0.16 if len(groups) < 3 else 0.07, "linewidth": 0}
            ax.fill_between(rows["k"], rows["speedup_low"], rows["speedup_high"], **shade)
    if timed:
        plain_line(ax.axhline)
    ax.set_xlabel("Draft length (markers are runs" + ("; shading is the range)" if timed else ")"))
    if varying:
        legend(ax)
    return ax
