"""Plots of what the rounds accept, over a whole trace and in single requests."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from simlab.core.errors import SimlabError, one_of
from simlab.core.metrics import measure
from simlab.reporting.columns import MOST_TOKENS
from simlab.reporting.plots.style import (
    BLUE,
    EASY,
    HARD,
    ORANGE,
    axes,
    band,
    boxes,
    labelled,
    legend,
    literal,
    series,
    shortened,
)

_FEWEST_ROUNDS = 10  # A rate over fewer is not drawn.


def lengths(data: pd.DataFrame, what: str = "drafted", ax: Axes | None = None) -> Axes:
    """Draw the cumulative distribution of the "drafted" or the "accepted" length of a round."""
    ax = axes(ax, f"Tokens {what} in a round", "Share of rounds at or below", True)
    for index, (family, rows) in enumerate(data.groupby("family", sort=False)):
        tokens, shares = np.append(0, rows["length"]), np.append(0, rows[what].cumsum())
        ax.step(tokens, shares, where="post", label=literal(family, 16), **series(index, marker=""))
    ax.set_ylim(0, 1.02)
    legend(ax)
    return ax


def easy_runs(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw how often a run of easy tokens, those that the drafter gets right, reaches each length."""
    ax = axes(ax, "Easy tokens in a row", "Share of runs at least as long", True)
    share = data["runs"][::-1].cumsum()[::-1] / data["runs"].sum()
    mean = np.average(data["length"], weights=data["runs"])
    ax.step(data["length"], share, where="pre", color=BLUE, marker="." if len(data) < 30 else "", label="this trace")
    span = np.arange(1, data["length"].max() + 1)
    ax.plot(span, (1 - 1 / mean) ** (span - 1), color="0.4", linestyle=":", label="if independent")
    ax.set(yscale="log", ylim=(share.min() / 2, 1.3))
    legend(ax)
    return ax


def by_position(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the acceptance at each draft position, both where the draft got that far and over all rounds."""
    ax = axes(ax, "Position in the draft", "Accepted", True)
    shown = data[data["reached"] >= min(_FEWEST_ROUNDS, data["reached"].max())]
    for index, (family, rows) in enumerate(shown.groupby("family", sort=False)):
        name = literal(family, 14)
        ax.plot(rows["position"], rows["conditional"], label=f"{name}, if reached", **series(index, linestyle="-"))
        band(ax, rows["position"], rows, series(index)["color"], ("conditional_ci_low", "conditional_ci_high"))
        hollow = series(index, linestyle=":", markerfacecolor="white")
        ax.plot(rows["position"], rows["of_rounds"], label=f"{name}, of all", **hollow)
    ax.set_ylim(0, 1.04)
    legend(ax, 2)
    return ax


def easy_raster(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw a row for each request, with a mark for each hard token."""
    ax = axes(ax, "Output position", "Request", True)
    spans, hard = data.groupby("request")["position"].agg(["min", "size"]), data[data["easy"] == 0]
    boxes(ax, spans["min"], spans["size"], spans.index - 0.5, 1, facecolor=EASY, linewidth=0, antialiased=False)
    runs = hard.groupby(["request", hard["position"].diff().ne(1).cumsum().rename("run")])["position"]
    rows = runs.size().index.get_level_values("request")
    boxes(ax, runs.min(), runs.size(), rows - 0.5, 1, facecolor=HARD, linewidth=0)
    ax.set(xlim=(0, data["position"].max() + 1), ylim=(data["request"].max() + 0.5, 0.5))
    ax.yaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
    legend(ax, handles=[Patch(color=EASY, label="easy (drafter right)"), Patch(color=HARD, label="hard")])
    return ax


def calibration(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw how often a draft's first token is accepted, by its confidence, with the share of tokens in each tenth."""
    ax = axes(ax, "Confidence", "Accepted")
    middles = (np.minimum(np.floor(data["confidence"] * 10), 9) + 0.5) / 10
    ax.bar(middles, data["tokens"] / data["tokens"].sum(), 0.09, color=ORANGE, alpha=0.5, label="share of tokens")
    ax.plot([0, 1], [0, 1], color="0.4", linestyle=":", label="calibrated")
    ax.plot(data["confidence"], data["acceptance"], label="drafter", **series(0))
    band(ax, data["confidence"], data, BLUE, ("acceptance_ci_low", "acceptance_ci_high"))
    ax.set(xlim=(0, 1.02), ylim=(0, 1.03))
    legend(ax)
    return ax


_MOST_PARTED = 120  # Between more rounds than this, white lines would hide the bars.
_MOST_MARKED = 80  # More requests than this are drawn as a line.
_MOST_POLICIES = 2


def _along(ax: Axes | None, data: pd.DataFrame, ylabel: str) -> Axes:
    return axes(ax, f"Output position in request {shortened(data['id'].iloc[0], 24)}", ylabel, True)


def _rates(rounds: pd.DataFrame, ax: Axes) -> Axes:
    ends, rates = rounds["start"] + rounds["accepted"], measure("acceptance_rate", rounds).where(rounds["drafted"] > 0)
    ax.plot(ends, rates, label="each round", **series(0, markersize=2.5, linewidth=0.8))
    if len(rounds):
        overall = rounds["accepted"].sum() / rounds["drafted"].sum()
        ax.axhline(overall, color="black", linestyle="--", linewidth=0.8, label="whole request")
    ax.set_ylim(-0.04, 1.04)
    legend(ax)
    return ax


def by_round(rounds: pd.DataFrame, ax: Axes | None = None, what: str = "tokens") -> Axes:
    """Draw what each round of one request drafted and accepted, from `Replay.rounds_of(request)`.

    A round's bar spans the tokens that it emitted. A tree is drawn at its depth. With `what="rate"` it draws the share
    of each draft that was accepted, as FailFast does.
    """
    if rounds["id"].nunique() != 1:
        raise SimlabError("by_round draws one request. Give it result.rounds_of(result.typical_request), or another.")
    if one_of("figure of rounds", what, ("tokens", "rate")) == "rate":
        return _rates(rounds[rounds["drafted"] > 0], _along(ax, rounds, labelled("Accepted of the draft", rounds)))
    ax = _along(ax, rounds, labelled("Tokens in the round", rounds))
    lines = {"edgecolor": "white", "linewidth": 0.3 if len(rounds) <= _MOST_PARTED else 0}
    drafted = "drafted" if rounds["depth"].eq(rounds["drafted"]).all() else "tree's depth"
    for column, label, colour in (("depth", drafted, EASY), ("accepted", "accepted", BLUE)):
        boxes(ax, rounds["start"], rounds["tokens"], 0, rounds[column], facecolor=colour, label=label, **lines)
    ax.set(xlim=(0, rounds["tokens"].sum()), ylim=(0, 1.04 * max(rounds["depth"].max(), 1)))
    ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    legend(ax)
    return ax


def along_request(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw one request's rounds, with its hard tokens marked below, from `diagnostics.along_request`.

    It draws the rounds that begin within the first 1,000 tokens. Of a table with no rounds, it draws the moving share
    of easy tokens.
    """
    data = data[data["start" if "round" in data else "position"] < MOST_TOKENS]
    if "round" in data:
        ax = by_round(data.drop_duplicates("round"), ax)
    else:
        ax = _along(ax, data, "Share of easy tokens")
        ax.plot(data["position"], data["rate"], color=BLUE, label="over 15 tokens")
        ax.set_ylim(0, 1.04)
    if len(hard := data["position"][data["easy"].eq(0).fillna(False)]):
        top = ax.get_ylim()[1]
        boxes(ax, hard, 1, -0.06 * top, 0.04 * top, facecolor=HARD, linewidth=0, label="hard token")
        ax.set_ylim(-0.08 * top, top)
    legend(ax)
    return ax


def wins(data: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each request's win over the best length of an autoregressive drafter, from the least to the greatest.

    It takes `Replay.requests` of a replay with `ar_trace`, or `diagnostics.win_by_request`, of which it draws the first
    two policies.
    """
    if "win_over_ar" not in data:
        raise SimlabError("This table has no win_over_ar. Replay with ar_trace, a draft model's recording.")
    ax = axes(ax, "Requests, in order of their win", labelled("Win over draft model's best k", data), True)
    for index, policy in enumerate(data["policy"].unique()[:_MOST_POLICIES]):
        values = np.sort(data["win_over_ar"][data["policy"] == policy])
        label = f"{literal(policy.partition(':')[0], 18)}: ahead on {(values > 1 + 1e-6).sum():,} of {len(values):,}"
        left_out = {"linestyle": "none"} if len(values) <= _MOST_MARKED else {"marker": ""}
        style = series(index, markersize=2.5, **left_out)
        ax.plot(np.arange(len(values)) + 1, values, label=label, **style)
    ax.axhline(1, color="black", linestyle="--", linewidth=0.8)
    legend(ax, 1)
    return ax
