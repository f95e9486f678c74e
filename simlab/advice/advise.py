"""Predicts the speedup at every draft length from an engine's log, a table or a few figures."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simlab.advice.cases import Given, Logs, read_logs
from simlab.advice.cautions import about_profile, about_runs, about_times
from simlab.advice.closed_form import conditions_of, plain_step_ms
from simlab.advice.curve import Table, frame_of, joined, rows_of
from simlab.advice.diagnosis import NextRun, beside_fastest, break_down, explain, most_informative
from simlab.advice.flags import Flags
from simlab.advice.forecast import (
    Forecast,
    Variant,
    across_cases,
    best_row,
    choose_row,
    has_speedups,
    of_variant,
    row_of,
    with_variant,
)
from simlab.advice.next_run import asking_again, launches
from simlab.advice.sorting import RunGroup, case_name, check_possible, sort_runs
from simlab.advice.verdicts import Answer, on_runs, without_speedups
from simlab.advice.whole_requests import Gains, judged
from simlab.core.columns import ColumnReading, Columns, listed_columns
from simlab.core.errors import SimlabError, public
from simlab.core.files import several
from simlab.core.limits import MAX_DRAFT_TOKENS, check_range
from simlab.core.notes import Note, announce
from simlab.engines.base import ENGINES
from simlab.engines.profiling.from_runs import stall_ms
from simlab.engines.run import Run
from simlab.hardware.profile import Profile, ProfileLike, load_profile
from simlab.simulation.choice import Verdict

if TYPE_CHECKING:
    import pandas as pd

_MOST_TRIALS = 8  # Of more cases than this, only the least sure get a search for their next run, which is slow.
_MOST_NAMED = 5
_ANY = Variant(None, (), 0, None)
_NOTHING_GIVEN = Given()


class Asked(NamedTuple):
    """The words of the command that would ask for this advice: for its runs, for its baseline, and for the rest."""

    logs: list[object]
    typed: list[object]  # These describe the runs that were given, and would not hold for a new one.
    baseline: list[object]
    options: list[object]


_UNKNOWN_FILES = Asked([], [], [], [])


@dataclass
class Advice(Answer):
    """The draft length to use, with the estimates behind it.

    `best_k` is 0 where nothing is sure to pay, and None where no speedup is known. With runs under several
    conditions, `cases` has the advice for each, and the rest is for one setting across them all.
    """

    best_k: int | None
    _predictions: Table = field(repr=False)
    engine: str
    settings: str | None
    runs: list[Run]
    notes: list[Note]
    best_p_min: float | None = None
    predicted_setting: str = ""  # This names the drafter, p-min and tree that `predictions` are for.
    speedup: float | None = None  # This is the best setting's speedup.
    reason: str = ""
    _by_setting: Table = field(default_factory=dict, repr=False)
    breakdown: dict[str, Any] | None = None
    why: list[str] = field(default_factory=list)
    next_run: dict[str, Any] | None = None
    group: str | None = None
    concurrency: int | None = None
    cases: list["Advice"] = field(default_factory=list)
    single_setting_speedup: float | None = None  # The one setting that is advised for all cases gives this here.
    verdict: Verdict = "open"
    next_step: str | None = None  # Where the verdict is open, these are the commands that would close it.
    conditions: dict[str, str] = field(default_factory=dict)
    under_load: list[Gains] = field(default_factory=list)
    columns: list[ColumnReading] = field(default_factory=list)

    @property
    def speculate(self) -> bool:
        return self.verdict == "pays"

    @cached_property
    def predictions(self) -> "pd.DataFrame":
        """A row for each length. The drafts have a fixed length, unless every run cut its drafts short."""
        return frame_of(self._predictions)

    @cached_property
    def by_setting(self) -> "pd.DataFrame":
        """A row for every case, drafter, p-min and length."""
        return frame_of(self._by_setting)

    def to_dict(self) -> dict[str, Any]:
        listed = {name: [item._asdict() for item in getattr(self, name)] for name in ("under_load", "columns")}
        listed |= {"predictions": rows_of(self._predictions), "by_setting": rows_of(self._by_setting)}
        return super().to_dict() | listed | {"fidelity": "estimated", "speculate": self.speculate}


def _shown(table: Table) -> Table:
    return {name: values for name, values in table.items() if name not in ("variant", "advisable")}


def _conclude(table: Table, main: Variant, runs: list[Run], flags: Flags | None, rough: bool, priced: bool) -> Advice:
    """Return the advice that a table of settings leads to. With `priced`, its times are a profile's, not measured."""
    advice = Advice(None, _shown(of_variant(table, main)), flags.engine if flags else "", None, runs, [])
    advice.predicted_setting, table = main.label, _as_chosen_from(table, priced)
    if (choice := choose_row(table)) is None:
        return advice
    best, advice.verdict = row_of(table, choice.best.key), choice.verdict
    advice.reason = on_runs(choice, table, runs, rough)
    if not choice.pays:
        return replace(advice, best_k=0, speedup=1.0, settings=flags.at(0, main) if flags else None)
    if best["k"] == table["k"].max():
        text = "The best length is the longest that was tried. Raise --max-k to look further."
        advice.notes.append(Note("longest-tried", text))
    advice.best_k, advice.best_p_min, advice.speedup = int(best["k"]), best["variant"].p_min, float(best["speedup"])
    return replace(advice, settings=flags.at(advice.best_k, best["variant"]) if flags else None)


def _as_chosen_from(table: Table, priced: bool) -> Table:
    return table | {"measured": np.full(len(table["k"]), False)} if priced else table


def _leading_variant(forecast: Forecast) -> Variant:
    best = best_row(forecast.table) if len(forecast.curves) > 1 else None
    return best["variant"] if best and best["variant"] in forecast.curves else forecast.main


def _advise_case(forecast: Forecast, flags: Flags, gains: list[Gains], is_belied: bool) -> Advice:
    case, table = forecast.case, forecast.table
    if is_belied:  # A whole request's speedup says nothing of a round's time.
        table["plain_steps"][:] = np.nan
    advice = _conclude(table, forecast.main, case.runs, flags, forecast.rough, forecast.profile is not None)
    advice.notes += [*about_runs(forecast), *(() if is_belied else about_times(forecast))]
    advice.group, advice.concurrency, advice.conditions = case.group, case.concurrency, case.conditions
    labels = {
        "setting": np.array([variant.label for variant in table["variant"]]),
        "p_min": np.array([variant.p_min for variant in table["variant"]], float),
        "case": np.full(len(table["k"]), case_name(case.group, case.concurrency)),
    }
    advice._by_setting, curve = _shown(table) | labels, forecast.curves.get(_leading_variant(forecast))
    if advice.best_k is None:
        advice.reason, fastest = without_speedups(forecast)
        advice.settings = fastest and flags.at(*fastest)
    if curve and curve.has_times:
        parts = break_down(curve)
        advice.breakdown, advice.why = parts._asdict(), explain(curve, parts)
    if gains:
        advice.under_load = gains
        advice.why.append(f"Under this load, {'; '.join(map(str, gains[:_MOST_NAMED]))}.")
    if is_belied:
        advice.reason += " That is by throughput and whole latency, as here the time of a token misleads."
        advice.why.append(
            "The time of a token leaves out each request's wait and prefill, and falls when fewer requests run at "
            "once. So the speedups are those of whole requests, and no other length is estimated."
        )
    return advice


def _trial(advice: Advice, forecast: Forecast) -> tuple[NextRun | None, Variant]:
    """Return the run to make next. Where the verdict is open, that is the setting on which it turns."""
    variant, table = _leading_variant(forecast), _as_chosen_from(forecast.table, forecast.profile is not None)
    if advice.verdict == "open" and not forecast.rough and (choice := choose_row(table)):
        best = row_of(table, choice.best.key)
        reason = f"k={best['k']} may give anything from {best['speedup_low']:.2f}x to {best['speedup_high']:.2f}x"
        return NextRun(int(best["k"]), f"{reason}, and its run shows whether it pays."), best["variant"]
    curve = forecast.curves.get(variant)
    if not curve or not (curve.has_times or advice.best_k is None):
        return beside_fastest(of_variant(forecast.table, variant)), variant
    trial = most_informative(curve, any(other.p_min == 0 for other in forecast.curves))
    return trial, variant._replace(p_min=0) if trial and trial.fixed_length else variant


def _propose(advice: Advice, forecast: Forecast, flags: Flags, asked: Asked, is_only_case: bool) -> None:
    trial, variant = _trial(advice, forecast)
    if trial and not (trial.k and any("setting" in run.assumed for run in forecast.case.runs)):
        settings = flags.at(trial.k, variant) if trial.k else flags.for_baseline
        advice.next_run = {"k": trial.k, "p_min": variant.p_min, "reason": trial.reason, "settings": settings}
    if advice.verdict == "open":
        k, has_baseline = trial.k if trial else 0, bool(forecast.case.plain)
        if not k and is_only_case and asked.logs + asked.typed and not has_baseline:
            lengths, runs, baseline = [0], asked.logs + asked.typed, []
        else:
            lengths = [k or forecast.case.runs[0].k, *([] if has_baseline and is_only_case else [0])]
            # The old runs stay, unless they were described by options or add nothing to a timed run of known length.
            is_kept = is_only_case and not asked.typed and not forecast.rough and advice.best_k is not None
            runs = asked.logs if is_kept else []
            baseline = asked.baseline or ([] if runs else ["--target-ms", f"{forecast.plain_ms or 0:.6g}"])
        again = asking_again(flags, lengths, runs, baseline, asked.options)
        advice.next_step = f"{launches(flags, lengths, variant)}\n{again}"


def _some(names: list[str]) -> str:
    return "; ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED))


def _name(case: Advice) -> str:
    return case_name(case.group, case.concurrency) or "no group"


def _advise_all(forecasts: list[Forecast], cases: list[Advice], flags: Flags) -> Advice:
    """Advise one setting for all the cases that have a speedup."""
    scored = [forecast for forecast, case in zip(forecasts, cases) if case.best_k is not None] or forecasts
    tables, runs = [forecast.table for forecast in scored], [run for case in cases for run in case.runs]
    table = across_cases(tables)
    alike = len(table["k"]) > 0
    if not alike:  # Each case keeps its drafter, and only the length is shared.
        tables = [with_variant(of_variant(forecast.table, forecast.main), _ANY) for forecast in scored]
        table = across_cases(tables)
    rough, priced = any(forecast.rough for forecast in scored), scored[0].profile is not None
    advice = _conclude(table, table["variant"][0], runs, flags if alike else None, rough, priced)
    advice.engine = flags.engine
    if not alike:
        text = "No one drafter and p-min ran in every case, so only a length is advised for them all."
        advice.notes.append(Note("no-common-setting", text))
    if advice.best_k is None and any(case.best_k is not None for case in cases):
        text = "No length has a speedup in every case, so none is advised for them all."
        advice.notes.append(Note("no-common-length", text))
    best = best_row(_as_chosen_from(table, priced)) if advice.best_k else None
    for rows, case in zip(tables, (case for case in cases if case.best_k is not None)):
        own = best and of_variant(rows, best["variant"])["speedup"][best["k"] - 1]
        case.single_setting_speedup = float(own) if own else advice.speedup
    if advice.reason and len(scored) > 1:
        advice.reason += f" These are geometric means over {len(scored)} cases."
    if advice.reason and (left_out := len(cases) - len(scored)):
        advice.reason += f" This leaves out the cases with no speedup: {left_out} of {len(cases)}."
    losing = [f"{_name(case)}, at {own:.2f}x" for case in cases if (own := case.single_setting_speedup or 1) < 1]
    paying = [f"{_name(case)}, at {case.speedup:.2f}x" for case in cases if case.speculate]
    if losing or (paying and advice.best_k == 0):
        exception = f"But it loses for {_some(losing)}" if losing else f"But speculation pays for {_some(paying)}"
        advice.reason += f" {exception}. Go by each case's own advice where you can."
    applying = defaultdict(list)
    for case in cases:
        for note in dict.fromkeys(case.notes):
            applying[note].append(_name(case))
    advice.notes += [note if len(own) == len(cases) else note.applying_to(_some(own)) for note, own in applying.items()]
    return replace(advice, cases=cases, _by_setting=joined([case._by_setting for case in cases]))


def _plain_ms(case: RunGroup, profile: Profile | None) -> float | None:
    if profile:
        conditions = conditions_of(case.runs, case.concurrency)
        return plain_step_ms(profile, conditions) + stall_ms(profile, case.runs[0], conditions.batch_size, False)
    times = [run.token_ms for run in case.plain if run.token_ms]
    return sum(times) / len(times) if times else None


def _timed_by_speedups(case: RunGroup, plain_ms: float | None) -> RunGroup:
    runs = [
        replace(run, token_ms=plain_ms / run.speedup, speedup=None) if plain_ms and run.speedup else run
        for run in case.runs
    ]
    return case._replace(runs=runs)


def _engine_of(runs: list[Run]) -> str:
    """Return the engine that the logs name, or else the one that a p-min points to, or else an empty name."""
    with_p_min = [name for name, engine in ENGINES.items() if engine.has_p_min and any(run.p_min for run in runs)]
    return next(filter(None, [*(run.engine for run in runs if run.engine in ENGINES), *with_p_min]), "")


def advice_from(
    logged: list[Run],
    plain: list[Run],
    max_k: int,
    given: Given = _NOTHING_GIVEN,
    profile: Profile | None = None,
    target_ms: float | None = None,
    engine: str | None = None,
    drafter_model: str | None = None,
    asked: Asked = _UNKNOWN_FILES,
) -> Advice:
    """Advise as `advise` does, from runs that have been read. The notes are returned, and not warned of."""
    runs, notes = given.applied_to(logged)
    columns = list(dict.fromkeys(reading for run in runs + plain for reading in run.columns))
    if target_ms is not None and not profile:
        typed = Run("", "your figure", token_ms=load_profile(target_ms=target_ms).target_ms, assumed=("typed",))
        # A table's one baseline may still be needed, to turn the times of whole requests into speedups.
        is_needed = len(plain) == 1 and not plain[0].token_ms
        plain = [replace(plain[0], token_ms=typed.token_ms) if is_needed else typed]
    cases, sorting_notes = sort_runs(runs, [] if profile else plain)

    def flags_for(some_runs: list[Run]) -> Flags:
        name = ENGINES.named(engine).name if engine else _engine_of(some_runs)
        return Flags(some_runs, name, drafter_model, given.drafters(), profile)

    lengths = np.arange(1, max(max_k, *(run.k + 1 for run in runs)) + 1)[:MAX_DRAFT_TOKENS]
    forecasts, each, own_flags = [], [], [flags_for(case.runs) for case in cases]
    for case, flags in zip(cases, own_flags):
        plain_ms, (scored, gains, is_belied) = _plain_ms(case, profile), judged(case)
        for run in () if profile else case.runs + scored.runs:
            check_possible(run, plain_ms)
        scored = _timed_by_speedups(scored, None if profile or is_belied else plain_ms)
        engine_name = _engine_of(case.runs) or flags.engine
        forecasts.append(Forecast(scored, lengths, engine_name, None if is_belied else plain_ms, profile))
        each.append(_advise_case(forecasts[-1], flags, gains, is_belied))
        each[-1].runs = case.runs if is_belied else scored.runs

    def doubt(at: int) -> tuple[bool, float]:
        highest = np.fmax.reduce(forecasts[at].table["speedup_high"])
        return each[at].verdict == "open", np.inf if each[at].best_k is None else highest / (each[at].speedup or 1)

    least_sure = sorted(range(len(cases)), key=doubt, reverse=True)
    for place, at in enumerate(least_sure):
        if place < _MOST_TRIALS or each[at].verdict == "open":
            _propose(each[at], forecasts[at], own_flags[at], asked, len(cases) == 1)
        each[at].notes += own_flags[at].notes
    advice = each[0]
    if len(each) > 1:
        advice = _advise_all(forecasts, each, flags_for(runs))
        if unsure := next((each[at] for at in least_sure if each[at].next_run), None):
            advice.next_run = (unsure.next_run or {}) | {"case": case_name(unsure.group, unsure.concurrency)}
        if advice.verdict == "open":
            advice.next_step = each[least_sure[0]].next_step or _next_for_all(advice, each, flags_for(runs), asked)
    if profile:
        notes += [note for forecast in forecasts for note in about_profile(profile, forecast)]
    advice.notes, advice.columns = sorting_notes + advice.notes + notes, columns
    return advice


def _next_for_all(advice: Advice, cases: list[Advice], flags: Flags, asked: Asked) -> str:
    """Return the commands for a verdict that is open although each case's is not: run one length in them all."""
    table, run = advice._predictions, max(cases, key=lambda case: case.speedup or 0).runs[0]
    k = int(table["k"][np.nanargmax(table["speedup"])]) if has_speedups(table) else run.k
    command = launches(flags, [k], Variant(run.method, (), run.p_min or 0, None))
    return f"{command}\n# Run that for every case, and add the results to those that you gave to simlab advise."


def _flags(**options: object) -> list[object]:
    """Return the words of the command line that give these options."""
    pairs = ((name, value) for name, values in options.items() if values is not None for value in several(values))
    return [
        word for name, value in pairs if not isinstance(value, Run) for word in (f"--{name.replace('_', '-')}", value)
    ]


@public
def advise(
    logs: Logs = (),
    baseline: Logs | None = None,
    hardware: ProfileLike | None = None,
    *,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    engine: str | None = None,
    method: str | None = None,
    drafter_model: str | None = None,
    k: int | None = None,
    max_k: int = 10,
    p_min: float | None = None,
    concurrency: int | None = None,
    tok_s: float | None = None,
    ms_per_token: float | None = None,
    acceptance_rate: float | None = None,
    tokens_per_round: float | None = None,
    baseline_tok_s: float | None = None,
    columns: Columns | None = None,
) -> Advice:
    """Predict every length from runs at one or more: logs, tables, or with no `logs` the figures of one run.

    The times come from the runs and a baseline (`baseline`, `target_ms` or `baseline_tok_s`), or else from a profile.
    `k`, `p_min`, `concurrency`, `method` and a speed say what a log does not. `engine` is the one to give settings for.
    `columns` corrects how a table is read, as `{"tok_s": "Speed"}` or `["tok_s=Speed"]`.
    """
    check_range("--max-k", max_k, 1, MAX_DRAFT_TOKENS)
    given = Given(k, p_min, concurrency, method, tok_s, ms_per_token, acceptance_rate, tokens_per_round)
    if sum((baseline is not None, hardware is not None or target_ms is not None, baseline_tok_s is not None)) > 1:
        raise SimlabError("Give one baseline: --baseline, --baseline-tok-s, --hardware or --target-ms.")
    logs, baseline, columns = several(logs), baseline and several(baseline), listed_columns(columns)
    asked = Asked(
        [log for log in logs if not isinstance(log, Run)],
        _flags(**asdict(replace(given, method=None, concurrency=None))),
        _flags(baseline=baseline, baseline_tok_s=baseline_tok_s, target_ms=target_ms),
        _flags(method=method, engine=engine, drafter_model=drafter_model, concurrency=concurrency),
    )
    asked.logs.extend(_flags(column=columns))
    if baseline_tok_s is not None:
        target_ms = given.token_ms("--baseline-tok-s", baseline_tok_s)
    logged, plain = read_logs(logs, baseline, k, columns)
    priced = hardware is not None or draft_ms is not None
    profile = load_profile(hardware, draft_ms=draft_ms, target_ms=target_ms) if priced else None
    advice = advice_from(logged, plain, max_k, given, profile, target_ms, engine, drafter_model, asked)
    advice.notes = announce(advice.notes)
    return advice
