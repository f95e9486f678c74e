"""The data behind the report's figures. Each function of `simlab.plots` names the one that makes its table."""

from simlab.reporting.diagnostics.rounds import along_request, round_statistics, win_by_request
from simlab.reporting.diagnostics.speedups import (
    featured,
    job_of,
    methods,
    methods_by_case,
    speedup_by_length,
    speedup_by_nodes,
    speedup_losses,
    time_split,
    timeline,
    under_load,
    winners,
)

__all__ = [
    "along_request", "featured", "job_of", "methods", "methods_by_case", "round_statistics", "speedup_by_length",
    "speedup_by_nodes", "speedup_losses", "time_split", "timeline", "under_load", "win_by_request", "winners",
]  # fmt: skip
