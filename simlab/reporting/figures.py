"""Which figures a report gets, with their titles and captions.

Each report gets the few that most papers print, and those that the user's own grids and flags ask for. A full report
gets them all.
"""

import re
from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from simlab.reporting import diagnostics
from simlab.reporting.cases import Case
from simlab.reporting.columns import HEADING_ROWS, MOST_TOKENS, case_headings
from simlab.reporting.figure_files import Planned, plot
from simlab.simulation.statistics.comparison import Comparison
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.results import swept_parameters

_SPEEDUP, _SETTINGS, _TIME, _ACCEPTANCE, _LOAD = "Speedup", "Settings", "Time", "Acceptance", "Load"
# A policy on its usual grid gets one figure, of its main parameter. These two get a second parameter as well.
_SECOND_PARAMETER = {"failfast": "step", "draft-verify": "max"}
_CASES_A_FIGURE = 12
_LOAD_INCHES = 3.2  # This height leaves room for a legend of whole settings.


def _bands(comparison: Comparison, sentence: str = "Shading is the 95% interval over prompts.") -> str:
    return f" {sentence}" if comparison.resampler.units > 1 else " One prompt gives no interval."


def _dashes(rows: pd.DataFrame) -> str:
    has_range = (rows["speedup_high"] > rows["speedup_low"]).any()
    return " Thin dashes bound the range that the profile and the recording leave open." if has_range else ""


def _height(rows: pd.DataFrame) -> float:
    """Return the height in inches of a figure with a row for each policy."""
    return 1.05 + 0.15 * max(len(rows), 3)


def _speedup_figures(comparison: Comparison) -> Iterator[Planned]:
    data = diagnostics.methods(comparison)
    caption = "Each policy's speedup. The dashed line is the best static length." + _bands(
        comparison,
        "Each is tuned on some prompts and scored on the others. Thin lines are 95% intervals, and overlap because "
        "prompts differ. Thick ones compare with static on the same prompts, so they show which differences are real. "
        "A diamond also allows for the number of policies tried.",
    )
    caption += " A pale bar is the whole range, which allows for the profile's times too."
    height = _height(data)
    yield Planned("methods", caption, data, plot("methods"), "The policies compared", _SPEEDUP, True, height)
    data, has_trees = diagnostics.speedup_by_length(comparison), bool(comparison.sweep["role"].eq("tree").any())
    caption = "Speedup against static length, with each dynamic policy at its best setting, on all prompts."
    caption += _bands(comparison) + _dashes(data)
    if data["role"].eq("formula").any():
        caption += " The textbook formula assumes independent acceptance and a flat verify pass."
    yield Planned("speedup-by-length", caption, data, plot("by_length"), "How long to draft", _SPEEDUP, True)
    if has_trees:
        data = diagnostics.speedup_by_nodes(comparison)
        caption = "Trees beside chains, at each number of drafted tokens that the target verifies, on all prompts."
        caption += _bands(comparison, "Shading is the 95% interval of the chain and of the fastest shape.")
        yield Planned("speedup-by-nodes", caption, data, plot("by_nodes"), "Trees and chains", _SPEEDUP, True)
        caption = "The tokens that a round of each tree and chain yields, whatever it costs."
        draw = plot("by_nodes", what="tokens_per_round")
        yield Planned("tokens-by-nodes", caption, data, draw, "Tokens a round, of trees and chains", _SPEEDUP)


def _win_figure(comparison: Comparison, others: Sequence[Comparison], full: bool) -> Iterator[Planned]:
    if (full or others) and len(data := diagnostics.win_by_request(comparison, others)):
        first = data.iloc[0]
        caption = (
            f"Each request's speedup over that under {first['ar_policy']} on {first['ar_trace']}, the best static "
            "length of an autoregressive (AR) drafter. Both sides are tuned on all prompts. The CSV has every policy."
        )
        if (lead := first["ar_trace"] != comparison.trace.name) or full:
            yield Planned(
                "win-by-request", caption, data, plot("wins"), "The win over the best AR length", _SPEEDUP, lead
            )


def _what_if_figure(comparison: Comparison) -> Planned:
    data = diagnostics.winners(comparison)
    caption = (
        "The fastest policy as the drafter's cost and the batch size change, tuned and scored on the same prompts. "
        "The outlined cell is this machine today."
    )
    if comparison.trace.row_group_count > 1:
        caption += f" It uses the first {len(comparison.trace.first_row_group())} requests."
    if data["speedup"].isna().any():
        largest = max(comparison.profile.batch, default=0)
        caption += f" The profile times {f'batches up to {largest}' if largest else 'no batch'}."
    height = 1.3 if data["drafter_cost"].nunique() == 1 else None
    return Planned("winners", caption, data, plot("winners"), "What if the costs changed", _TIME, height=height)


def _time_figures(comparison: Comparison, job: Job, full: bool) -> Iterator[Planned]:
    if job.schedule.overlaps:
        caption = "The first turns of the first request on two devices. Gaps are idle time."
        data = diagnostics.timeline(comparison, job)
        yield Planned("timeline", caption, data, plot("timeline"), "Two devices at work", _TIME, height=1.5)
        return
    data, caption = diagnostics.time_split(comparison), "The time of a token, under each policy's best setting."
    height = _height(data)
    yield Planned("time-split", caption, data, plot("time_split"), "Where the time goes", _TIME, height=height)
    if not full:
        return
    caption = "The ideal is the same rounds with only accepted tokens drafted, a flat verify pass and no overhead."
    data = diagnostics.speedup_losses(comparison)
    yield Planned("speedup-losses", caption, data, plot("losses"), "Where speedup is lost", _TIME, height=height)
    yield _what_if_figure(comparison)


def _request_caption(data: pd.DataFrame, chosen: bool) -> str:
    rounds, first = data.drop_duplicates("round"), data.iloc[0]
    typical = "" if chosen else ", a typical one,"
    is_cut = rounds["start"].max() >= MOST_TOKENS
    cut = f" Of its {len(data):,} tokens, about the first {MOST_TOKENS:,} are drawn." if is_cut else ""
    return (
        f"Request {first['id']}{typical} under {first['policy']}. Each bar is a round, as wide as the tokens that it "
        f"emitted. Of {rounds['drafted'].sum():,} drafted tokens, {rounds['accepted'].sum():,} were accepted.{cut}"
    )


def _acceptance_figures(
    comparison: Comparison, job: Job, request: str | None, policy: str | None, full: bool
) -> Iterator[Planned]:
    tables, bands = diagnostics.round_statistics(comparison, job, request, policy, full), _bands(comparison)
    drawn = " Positions that the log does not show are one draw of the estimate." if job.fit else ""

    def figure(
        name: str, key: str, title: str, caption: str, draw: Callable[..., object], lead: bool = False
    ) -> Iterator[Planned]:
        if len(tables.get(key, ())) and (full or key in ("along_request", "by_position")):
            yield Planned(name, caption + drawn, tables[key], draw, title, _ACCEPTANCE, lead)

    caption = _request_caption(tables["along_request"], request is not None or len(comparison.trace) == 1)
    title, asked = "One request's rounds", request is not None or policy is not None
    yield from figure("acceptance-along-request", "along_request", title, caption, plot("along_request"), asked)
    depth = " A tree's length is its depth." if comparison.sweep["role"].eq("tree").any() else ""
    caption = f"The share of rounds that draft up to each length.{depth}"
    yield from figure("drafted-lengths", "lengths", "Drafted lengths", caption, plot("lengths", what="drafted"))
    caption, draw = "The share of rounds that accept up to each length.", plot("lengths", what="accepted")
    yield from figure("accepted-lengths", "lengths", "Accepted lengths", caption, draw)
    caption = f"How often each token of a draft is accepted: where all before it were, and of all rounds.{bands}"
    title = "Acceptance by draft position"
    yield from figure("acceptance-by-position", "by_position", title, caption, plot("by_position"))
    caption = "Runs of easy tokens, those that the drafter gets right, against runs of independent ones."
    yield from figure("easy-runs", "easy_runs", "Runs of easy tokens", caption, plot("easy_runs"))
    caption = "Up to 256 tokens of each of the first 64 requests. A token that no round can draft is left blank."
    yield from figure("easy-raster", "easy_raster", "Easy and hard tokens", caption, plot("easy_raster"))
    caption = f"How often a draft's first token is accepted, by the drafter's confidence in it.{bands}"
    yield from figure("calibration", "calibration", "Confidence and acceptance", caption, plot("calibration"))


def _parameter_figures(comparison: Comparison, full: bool) -> Iterator[Planned]:
    table = comparison.sweep
    skipped = table["role"].isin(["tree", "static"]) | table["family"].isin([] if full else comparison.usual)
    for family, swept in swept_parameters(table[~skipped]).items():
        rows, names = table[table["family"].isin([family, "static"])].dropna(axis=1, how="all"), swept
        if family in comparison.usual:
            main = [name for name in swept if name != "max"][:1]
            names = main + [name for name in swept if name == _SECOND_PARAMETER.get(family) and name not in main]
        stem, rest = re.sub(r"\W+", "-", family), ", with the other parameters at their best" if len(swept) > 1 else ""
        for name in names:
            caption = f"The speedup of {family} against {name}, on all prompts{rest}.{_bands(comparison)}"
            caption += _dashes(rows)
            draw = plot("by_parameter", family=family, parameter=name)
            yield Planned(f"{stem}-by-{name}", caption, rows, draw, f"{family}: {name}", _SETTINGS)
        if len(names) > 1:
            caption = f"The speedup of {family} against {names[0]} and {names[1]}. The star is the best."
            draw = plot("heat_map", family=family, x=names[0], y=names[1])
            yield Planned(f"{stem}-heat-map", caption, rows, draw, f"{family}: {names[0]} and {names[1]}", _SETTINGS)


def _load_caveats(data: pd.DataFrame) -> str:
    text = "The settings are this case's best, and a draft of one token; they are not tuned for each load."
    if data["overloaded"].any():
        text += " An overloaded server's queue grows without end, so its latency depends on how long it runs."
    return text


def _load_figures(case: Case) -> Iterator[Planned]:
    """Plan the curves that were asked for. Their shading is over the simulated runs, and not over prompts."""
    for key, words in (("concurrency", "requests in flight"), ("rate", "requests a second")):
        if loads := getattr(case, key):
            data = diagnostics.under_load(case.comparison, **{key: loads})
            case.load_notes += data.attrs["notes"]
            caveats = _load_caveats(data)
            caption = f"A simulated server, at each number of {words}. Lower and further right is better. {caveats}"
            title = f"Latency and throughput, by {words}"
            yield Planned(f"latency-by-{key}", caption, data, plot("load_curves"), title, _LOAD, True, _LOAD_INCHES)
            caption = f"Below 1, speculation no longer pays. Shading is the range of each speedup. {caveats}"
            title = f"Speedup, by {words}"
            yield Planned(f"speedup-by-{key}", caption, data, plot("by_load"), title, _LOAD, True, _LOAD_INCHES)


def plan_figures(
    comparison: Comparison,
    job: Job,
    request: str | None = None,
    policy: str | None = None,
    others: Sequence[Comparison] = (),
    full: bool = True,
) -> Iterator[Planned]:
    """Plan a comparison's figures. `request` and `policy` choose what is drawn round by round.

    `others` may hold the autoregressive drafter against which each request's win is drawn.
    """
    yield from _speedup_figures(comparison)
    yield from _win_figure(comparison, others, full)
    yield from _time_figures(comparison, job, full)
    yield from _acceptance_figures(comparison, job, request, policy, full)
    yield from _parameter_figures(comparison, full)


def case_figures(case: Case, cases: Sequence[Case], full: bool = True) -> Iterator[Planned]:
    """Plan the figures of one of the report's cases."""
    comparison, others = case.comparison, [other.comparison for other in cases if other is not case]
    yield from plan_figures(
        comparison, diagnostics.job_of(comparison), case.show_request, case.show_policy, others, full
    )
    yield from _load_figures(case)


def overview_figures(cases: Sequence[Case]) -> Iterator[Planned]:
    """Plan the figures that set the cases side by side, if there are several."""
    parts = -(-len(cases) // _CASES_A_FIGURE) if len(cases) > 1 else 0
    caption = (
        "The best static length, dynamic policy and tree of each case, tuned on some prompts and scored on the others. "
        "The CSV names them."
    )
    for part in range(parts):
        shown = cases[len(cases) * part // parts : len(cases) * (part + 1) // parts]
        name, data = f"methods-by-case-{part + 1}" if part else "methods-by-case", diagnostics.methods_by_case(shown)
        headings = case_headings(data).unique()
        height = 0.7 + 0.3 * (len(shown) + sum(0.2 + HEADING_ROWS * len(text.split("\n")) for text in headings))
        yield Planned(name, caption, data, plot("by_case"), "The cases side by side", _SPEEDUP, True, height)
