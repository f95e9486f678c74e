"""Figures. Each function takes a table and optional axes, draws, and returns the axes."""

from simlab.reporting.plots.estimate import estimate_figure
from simlab.reporting.plots.load import by_load, load_curves
from simlab.reporting.plots.policies import by_case, methods, winners
from simlab.reporting.plots.reach import frontier
from simlab.reporting.plots.rounds import (
    along_request,
    by_position,
    by_round,
    calibration,
    easy_raster,
    easy_runs,
    lengths,
    wins,
)
from simlab.reporting.plots.speedup import (
    by_batch_size,
    by_drafter,
    by_drafter_option,
    by_length,
    by_nodes,
    by_parameter,
    heat_map,
    sweep_figure,
)
from simlab.reporting.plots.style import paper_style, save, write
from simlab.reporting.plots.timing import (
    advised,
    losses,
    measured_figure,
    time_split,
    timeline,
    validation,
    verify_curve,
)

__all__ = [
    "along_request", "by_batch_size", "by_length", "by_parameter", "by_position", "calibration", "easy_raster",
    "easy_runs", "heat_map", "lengths", "losses", "paper_style", "save", "sweep_figure", "time_split", "timeline",
    "validation", "verify_curve", "winners", "write", "advised", "by_nodes", "by_drafter", "by_drafter_option",
    "by_case", "by_round", "methods", "wins", "by_load", "load_curves", "measured_figure", "estimate_figure",
    "frontier",
]  # fmt: skip
