"""The figure of an estimate."""

import pandas as pd
from matplotlib.figure import Figure

from simlab.reporting.columns import RANGE
from simlab.reporting.plots.style import BLUE, RED, axes, band, literal, log_ticks, paper_style

_LABELS = {"k": "Draft length", "batch_size": "Batch size", "context": "Tokens of context"}


def estimate_figure(table: pd.DataFrame) -> Figure:
    """Draw the result of `simlab.estimate`: the speedup by draft length, and the best's by batch size and context."""
    facts = table.attrs
    panels = {"k": table} | {key: pd.DataFrame(facts[f"by_{key}"]) for key in _LABELS if facts.get(f"by_{key}")}
    with paper_style():
        figure = Figure((2 + 2.4 * len(panels), 3.3), layout="constrained")
        for ax, (key, rows) in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items()):
            if key == "k":
                axes(ax, _LABELS[key], "Speedup (estimated; shading is the range)", whole_x=True)
            else:
                axes(ax, f"{_LABELS[key]}, at k = {facts['k']}")
                log_ticks(ax, [4**power for power in range(10) if rows[key].min() <= 4**power <= rows[key].max()])
            ax.plot(rows[key], rows["speedup"], color=BLUE)
            band(ax, rows[key], rows, BLUE, RANGE)
            ax.plot(max(facts[key], rows[key].min()), facts["speedup"], "o", color=RED, markersize=5)
            ax.axhline(1, color="black", linestyle="--", linewidth=0.8)
        figure.axes[0].set_ylim(bottom=0)
        title = f"k = {facts['k']} gives {facts['speedup']:.2f}\N{MULTIPLICATION SIGN}"
        if "target" in facts:
            setting = f"{facts['target']} with {facts['drafter']}, on {facts['device']}"
            title = f"{literal(setting, 110)}\nUnder {literal(facts['engine'] or 'any engine')}, {title}"
        figure.suptitle(title, fontsize=10)
    return figure
