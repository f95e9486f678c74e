"""The ranking of a sweep's rows. Only those of one *contest* are compared: one target's outputs on one machine."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from simlab.core.errors import public
from simlab.simulation.sweeps.results import fastest_rows

if TYPE_CHECKING:
    import pandas as pd

IN_GROUP = "speedup_in_"  # A column with this prefix holds the speedup on one group of prompts.
_RANKED = [
    "contest", "machine", "batch_size", "drafter_name", "policy", "tokens_per_round", "speedup", "speedup_low",
    "speedup_high", "is_best", "fidelity", "pricing", "trace", "drafter", "hardware", "win_over_ar",
]  # fmt: skip


def leaders_of(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return the fastest row that can run in each group, or its bound if it has no other."""
    return fastest_rows(table, by, table["speedup"] * np.where(table["role"] == "bound", 1e-12, 1))


def with_ranks(table: pd.DataFrame, is_shared: np.ndarray, is_ar: np.ndarray, compares: bool) -> pd.DataFrame:
    """Add the column `is_best`, and `win_over_ar` if the sweep `compares` drafters and one is autoregressive.

    `is_shared` marks the rows that are priced at a rival's cost too. A contest with such a row has no best.
    """
    contests = table["contest"]
    is_best = table.index.isin(leaders_of(table, ["contest"]).index) & (table["role"] != "bound")
    table = table.assign(is_best=is_best & ~contests.isin(contests[is_shared]))
    if compares and len(rivals := table[is_ar & (table["role"] == "static")]):
        # FailFast prices its diffusion drafter as the one draft model. Among several, that would rank them.
        unsure = rivals[is_shared[rivals.index]].groupby("contest")["drafter_name"].nunique()
        rivals = rivals[~rivals["contest"].isin(unsure.index[unsure > 1])]
        table["win_over_ar"] = table["speedup"] / contests.map(rivals.groupby("contest")["speedup"].max())
    return table


@public
def rank_drafters(table: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each drafter of a sweep at its best setting, with its speedup on each group of prompts.

    Rows with one `contest` share a target, its outputs, a machine and a batch size. The fastest is first, and is
    `is_best`. Drafters that were priced at one cost stay in the order given, and none is the best.
    """
    rows = leaders_of(table, ["contest", "drafter_name"])
    order = np.lexsort((-rows["speedup"] * rows.groupby("contest")["is_best"].transform("any"), rows["contest"]))
    groups = rows.filter(regex=f"^{IN_GROUP}").dropna(axis=1, how="all").columns
    return rows.iloc[order].filter([*_RANKED[:5], *groups, *_RANKED[5:]]).reset_index(drop=True)
