"""The frontier of what a speedup would take."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from simlab.reporting.plots.style import BLUE, RED, axes, legend
from simlab.simulation.sweeps.reach import Reach


def frontier(found: Reach, ax: Axes | None = None) -> Axes:
    """Draw the costs and acceptances that reach the goal of `simlab.reach`, with today's drafter and its ways there."""
    ax, rows = axes(ax, "Acceptance at k = 1 (estimated, apart from today's)", "Drafter's pass (ms)"), found.frontier
    rate, cost, goal = found.today["acceptance"], found.today["draft_ms"], f"{found.goal:g}\N{MULTIPLICATION SIGN}"
    low, high = (rows[f"draft_ms_{end}"].fillna(0) for end in ("low", "high"))
    ax.fill_between(rows["acceptance"], 0, low, color=BLUE, alpha=0.3, linewidth=0, label=f"reaches {goal}")
    ax.fill_between(rows["acceptance"], low, high, color=BLUE, alpha=0.12, linewidth=0, label="may reach it")
    ax.plot(rows["acceptance"], rows["draft_ms"], color=BLUE, label="frontier")
    for end in ((rate, found.draft_ms.value), (found.acceptance.value, cost)):
        if not np.isnan(end).any():
            ax.plot(*zip((rate, cost), end), ":", color=RED, marker=".")
            label = f"{end[1]:.3g} ms" if end[0] == rate else f"{end[0]:.0%}"
            ax.annotate(label, end, (5, -9), textcoords="offset points", color=RED, fontsize=8)
    ax.plot(
        rate, cost, "o", color=RED, markersize=5, label=f"today, {found.today['speedup']:.2f}\N{MULTIPLICATION SIGN}"
    )
    ax.set(
        xlim=(max(min([rate, *rows["acceptance"][high > 0]]) - 0.1, 0), 1), ylim=(0, 1.1 * max(cost, high.max()) or 1)
    )
    ax.xaxis.set_major_formatter(PercentFormatter(1, 0))
    legend(ax, 2)
    return ax
