"""What the figures' tables and their plots agree on. It stands apart so that making a table needs no matplotlib."""

import textwrap

import pandas as pd

INTERVAL = ("speedup_ci_low", "speedup_ci_high")  # These columns hold a speedup's 95% interval.
RANGE = ("speedup_low", "speedup_high")
NOT_MEASURED, NO_WINNER = "not measured", "none"  # These stand in for the winner in a cell of `winners`.
MOST_TOKENS = 1000  # Of a longer output only the start is drawn, as a round would be thinner than a line.
HEADING_ROWS = 0.5  # A line of a heading is this tall, as a share of a case's row.
_HEADING_CHARACTERS = 52  # So many fit in a paper's column.


def case_headings(cases: pd.DataFrame) -> pd.Series:
    """Return the lines that stand above each case: its machine, and then its target and prompts. None is cut."""
    cases = cases.fillna("").astype(str)
    machines, models = (
        (cases["machine"], cases["model"]) if "machine" in cases else (cases["target"], [""] * len(cases))
    )
    datasets = cases["dataset"] if cases["dataset"].nunique() > 1 else [""] * len(cases)
    parts = ((machine, ", ".join(filter(None, rest))) for machine, *rest in zip(machines, models, datasets))
    lines = ([line for part in both for line in textwrap.wrap(part, _HEADING_CHARACTERS)] for both in parts)
    return pd.Series(["\n".join(own) for own in lines], cases.index)
