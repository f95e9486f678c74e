"""Every metric that is a ratio of totals, defined once. docs/concepts.md says what each means.

A formula takes totals by name, as numbers, arrays or the columns of a table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

SPEEDUPS = ("speedup", "speedup_low", "speedup_high")  # These columns hold a speedup and the ends of its range.


class Metric(NamedTuple):
    formula: Callable[[Any], Any]
    heading: str  # The terminal's tables use this heading and this format.
    pattern: str = ".2f"


def _or_one(count: Any) -> Any:
    return count + (count == 0)


METRICS = {
    "speedup": Metric(lambda t: t["baseline_ms"] / t["total_ms"], "speedup"),
    "acceptance_rate": Metric(lambda t: t["accepted"] / _or_one(t["drafted"]), "accept\nrate", ".0%"),
    "tokens_per_round": Metric(lambda t: t["tokens"] / t["rounds"], "tokens\n/round"),
    "mean_drafted": Metric(lambda t: t["drafted"] / t["rounds"], "drafted", ".1f"),
    "mean_accepted": Metric(lambda t: t["accepted"] / t["rounds"], "accepted", ".1f"),
    "passes_per_round": Metric(lambda t: t["draft_passes"] / t["rounds"], "passes\n/round"),
    "drafter_share": Metric(lambda t: t["drafter_ms"] / t["total_ms"], "drafter\ntime", ".0%"),
    "ms_per_token": Metric(lambda t: t["total_ms"] / t["tokens"], "ms\n/token"),
    "baseline_ms_per_token": Metric(lambda t: t["baseline_ms"] / t["tokens"], "plain ms\n/token"),
    "round_steps": Metric(
        lambda t: t["total_ms"] / t["rounds"] / measure("baseline_ms_per_token", t), "in plain steps"
    ),
}


def measure(name: str, totals: Any) -> Any:
    return METRICS[name].formula(totals)


def measures(totals: Any, *names: str) -> dict[str, Any]:
    return {name: measure(name, totals) for name in names}


def columns_of(*names: str) -> dict[str, tuple[str, str]]:
    """Return the heading and the format of each metric, as the terminal's tables take them."""
    return {name: METRICS[name][1:] for name in names}
