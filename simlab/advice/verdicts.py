"""The answer that `recommend`, `advise` and `tune` give, and every sentence in which they word a choice."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from simlab.advice.curve import Table, mean_token_ms
from simlab.advice.forecast import Forecast, Variant, length_is_known, row_of
from simlab.core.metrics import SPEEDUPS, measure
from simlab.drafters.base import Drafter
from simlab.drafters.methods import DRAFT_MODEL
from simlab.engines import shell
from simlab.engines.llamacpp.gguf import is_gguf
from simlab.engines.run import Run
from simlab.simulation.choice import Candidate, Choice

if TYPE_CHECKING:
    import pandas as pd

    from simlab.simulation.serving.traffic import Traffic
    from simlab.traces import Trace

_DEEPER = 16  # A deeper recording is proposed with at least this depth.
_AGAINST = "Do not speculate"
NO_DRAFTER = f"# {_AGAINST}: run with no drafter."  # These are plain decoding's settings where no engine is named.


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return value.to_dict() if hasattr(value, "to_dict") else value


@dataclass
class Answer:
    """A choice of settings. Each subclass is a dataclass that adds its own evidence."""

    def to_dict(self) -> dict[str, Any]:
        """Return what the command prints under --json. A subclass adds its tables, which are kept out of its `repr`."""
        return {field.name: _as_json(getattr(self, field.name)) for field in fields(self) if field.repr}


def on_trace(
    choice: Choice, engine: str, settings: int, low: float, totals: dict[str, Any], plain_prefill_ms: float
) -> str:
    """Word a choice among replayed settings. `totals` are the best one's figures, with its prefill kept apart.

    `low` is the low end of its interval.
    """
    tokens, decoding = totals["tokens_per_round"], measure("speedup", totals)
    if choice.pays:
        opening = f"{_best_of(settings, engine)}, at" if settings > 1 else "It yields"
        return f"{opening} {tokens:.2f} tokens a round.{_within_noise(low)}"
    if choice.verdict == "open" or choice.best.speedup > 1:
        return _unsure(choice, "over whole requests")
    if decoding > 1:
        saved_s = (totals["baseline_ms"] - totals["total_ms"]) / totals["requests"] / 1000
        added_s = (totals["prefill_ms"] - plain_prefill_ms) / totals["requests"] / 1000
        return (
            f"{_loses(choice)} over whole requests. It decodes at {decoding:.2f}x, which saves {saved_s:.3g} s a "
            f"request, but the drafter takes {added_s:.3g} s to read the prompt."
        )
    steps = measure("round_steps", totals)
    drafting, verifying = (steps * totals[part] / totals["total_ms"] for part in ("drafter_ms", "verify_ms"))
    figure = _with_ends(*(totals[end] * decoding / totals["speedup"] for end in SPEEDUPS))
    return (
        f"{_AGAINST}. The best setting, {choice.best.key}, runs at {figure}: a round yields {tokens:.2f} "
        f"tokens but takes as long as {steps:.2f} plain ones, {drafting:.2f} to draft and {verifying:.2f} to verify."
    )


def on_load(choice: Choice, engine: str, settings: int, low: float, loads: "list[Traffic]") -> str:
    """Word a choice among settings that were simulated under these loads."""
    what = "throughput" if loads[0].concurrency else "mean latency"
    if len(loads) > 1:
        what += f", as a geometric mean over {len(loads)} loads"
    if not choice.pays:
        is_unsure = choice.verdict == "open" or choice.best.speedup > 1
        return _unsure(choice, f"in {what}") if is_unsure else f"{_loses(choice)} in {what}."
    return f"{_best_of(settings, engine)}, by {what}.{_within_noise(low)}"


def _loses(choice: Choice) -> str:
    figure = _with_ends(choice.best.speedup, choice.best.assured, choice.best.high or choice.best.speedup)
    return f"{_AGAINST}. The best setting, {choice.best.key}, runs at {figure}"


def _with_ends(speedup: float, low: float, high: float) -> str:
    return f"{speedup:.2f}x" + (f" ({low:.2f} to {high:.2f})" if f"{low:.2f}" != f"{high:.2f}" else "")


def _ranged(candidate: Candidate) -> str:
    return f"{candidate.assured:.2f}x to {candidate.high or candidate.speedup:.2f}x"


def _unsure(choice: Choice, measure: str) -> str:
    figures = f"The best setting, {choice.best.key}, may run at {_ranged(choice.best)} {measure}"
    if choice.verdict == "open":
        return f"The verdict is open. {figures}, depending on times that the profile leaves unsure."
    return f"{_AGAINST}. {figures}, which is too little to count on."


def on_unsure_rival(rival: Candidate) -> str:
    return f" {rival.key} may be faster, but rests on untimed passes: {_ranged(rival)} over whole requests."


def _best_of(settings: int, engine: str) -> str:
    return f"The best of {settings} settings that {engine} can run"


def _within_noise(low: float) -> str:
    return " On other prompts, it may not pay." if low <= 1 else ""


def on_form(drafter: str, engine: str, forms: int, widths: int, drafters: int) -> str:
    """Say which form of which of the `drafters` a choice is for. It had so many `forms`, and `widths` of a block."""
    text = f" That is with --drafter {drafter}." if widths or forms > 1 or drafters > 1 else ""
    if widths:
        text += (
            f" {engine}'s draft length sets the block's width, so only the widths that the trace answers were tried."
        )
    if widths == 1:
        text += " Record more with --block-size."
    if forms > 1:
        text += f" This is the best of {forms} forms of the drafter."
    return text


def on_longest(trace: "Trace", drafter: Drafter, length: int) -> str:
    """Say that the best length is the longest that was tried, and give the command that looks further."""
    header, depth = trace.header, drafter.traits.depth
    if depth != length:
        grid = f"static:k={length}..{min(depth or 4 * length, 4 * length)}"
        return (
            f" Its length, {length}, is the longest that is searched, so a longer draft may be faster. To see, run "
            f"`simlab sweep` with this trace, drafter, profile and engine, and --policy {grid}."
        )
    if header.get("served_k") and header.method != DRAFT_MODEL.name:
        step = drafter.how_to_deepen(2 * length)
        return f" Its length, {length}, is the server's own, so a longer draft may be faster. To see, {step}."
    # The same outputs serve again, unless the recording needs the target's probabilities or llama-server.
    reusable = drafter.traits.has_tokens and not (header.synthetic or header.sampled_drafts or is_gguf(header.target))
    source = ["--completions", trace.source] if reusable and not drafter.traits.is_log else ["--prompts", "PROMPTS"]
    models = ["--target", header.target or "TARGET", "--drafter", header.drafter or "DRAFTER"]
    deeper = ["--depth", max(2 * length, _DEEPER), "--out", "deeper.parquet"]
    return (
        f" Its length, {length}, is the trace's depth, so a longer draft may be faster. To see, record deeper, with "
        f"your other options as before: `simlab record {shell.join([*models, *source, *deeper])}`."
    )


def _named(k: int, variant: Variant) -> str:
    return f"k={k}" + (f" ({variant.label})" if variant.label else "")


def on_runs(choice: Choice, table: Table, runs: list[Run], rough: bool) -> str:
    """Word a choice among the rows of a forecast's table. `rough` says that the runs' draft lengths are not known."""
    row = row_of(table, choice.best.key)
    name, is_estimate = _named(row["k"], row["variant"]), not row["measured"]
    figure = f"{'estimated' if is_estimate else 'measured'} at {_with_ends(*(row[end] for end in SPEEDUPS))}"
    guessed = next((run.k for run in runs if "k" in run.assumed), None) if rough else None
    proviso = f", if the run had k={guessed}" if guessed else ""
    if not choice.pays and is_estimate and row["speedup_high"] > 1:
        opening = "The verdict is open" if choice.verdict == "open" else f"{_AGAINST} on this evidence"
        return f"{opening}{proviso}. The best, {name}, is {figure}, which may well be a loss."
    if not choice.pays:
        return f"{_AGAINST}{proviso}: no setting is faster than plain decoding. The best, {name}, is {figure}."
    if rough and is_estimate:
        return f"A rough guess{proviso}: {name}, {figure}."
    ran = max((s for s in table["speedup"][table["advisable"] & table["measured"]] if s > 0), default=0)
    against = f" The best that ran gave {ran:.2f}x." if ran > 0 and is_estimate else ""
    if choice.fastest.speedup > 1.02 * choice.best.speedup:
        rival = row_of(table, choice.fastest.key)
        against += (
            f" {_named(rival['k'], rival['variant'])} may be faster, but is less sure: {_ranged(choice.fastest)}."
        )
    return f"Speculate. Best: {name}, {figure}.{against}"


def without_speedups(forecast: Forecast) -> tuple[str, tuple[int, Variant] | None]:
    """Word what the runs' speeds show where no length can be advised. Also return the fastest setting, if known."""
    settings: dict[tuple[int, Variant], list[Run]] = {}
    for run in (run for run in forecast.case.runs if run.token_ms):
        settings.setdefault((run.k, forecast.variant_of(run)), []).append(run)
    if not settings or forecast.profile:
        return "", None
    fastest = min(settings, key=lambda setting: mean_token_ms(settings[setting]))
    token_ms = mean_token_ms(settings[fastest])
    if forecast.plain_ms:
        return f"As it ran, it measured {forecast.plain_ms / token_ms:.2f}x. Its counts show no length to advise.", None
    if not (length_is_known(run := settings[fastest][0]) or run.stated_k):
        return "", None
    which = f"The fastest that ran is {_named(*fastest)}," if len(settings) > 1 else f"{_named(*fastest)} ran"
    return f"{which} at {1000 / token_ms:.1f} tokens a second. Whether that beats plain decoding is not known.", fastest


def on_timings(choice: Choice, row: "pd.Series", replayed: "pd.DataFrame", why: list[str]) -> str:
    """Word a choice among settings that `tune` timed. `row` is the best one's, and `why` explains a head's times."""
    predicted, measured, expected = (row[f"{kind}_speedup"] for kind in ("predicted", "measured", "expected"))
    if choice.pays and math.isnan(measured):
        return f"Speculate. Estimated at {expected:.2f}x. The time ran out before any setting was timed."
    if choice.pays:
        noise = "" if math.isnan(row["noise"]) else f" ± {row['noise']:.1%}"
        prediction = "" if math.isnan(predicted) else f", and predicted at {predicted:.2f}x"
        return (
            f"Speculate. Measured at {measured:.2f}x{noise}{prediction}. Over all the prompts it is expected at "
            f"{expected:.2f}x, or {choice.best.speedup:.2f}x with the time to read them, which is the most of those "
            "that paid."
        )
    if math.isnan(measured):
        text = f"The best setting ({row['kind']}) is estimated at {expected:.2f}x."
    else:
        text = (
            f"The best setting ({row['kind']}) ran at {measured:.2f}x, and is expected at "
            f"{expected:.2f}x over all the prompts."
        )
        if row["drafted"] == 0:
            text += " It drafted nothing when it was timed."
        elif row["in_doubt"]:
            text += f" It was predicted at {predicted:.2f}x, and there was no time to find which is right."
        elif choice.best.speedup > 1 or (expected <= 1 < measured):
            text += " That is too little, or too unsure, to count on."
    if expected > 1 >= choice.best.speedup:
        text += f" With the time that the drafter takes to read each prompt, that falls to {choice.best.speedup:.2f}x."
    if choice.verdict == "open":
        text += " The next step may settle it, with your other options as before."
    for _, best in replayed[replayed["kind"] == "draft model"].head(1).iterrows():
        text += (
            f" At the draft model's best fixed length, a round yields {best['tokens_per_round']:.2f} tokens and takes "
            f"as long as {best['round_steps']:.2f} plain ones."
        )
    for _, best in replayed[replayed["kind"] == "n-grams"].head(1).iterrows():
        text += f" With n-grams, a round yields {best['tokens_per_round']:.2f} and takes {best['round_steps']:.2f}."
    return " ".join(["The verdict is open." if choice.verdict == "open" else f"{_AGAINST}.", text, *why])
