"""The notes that qualify advice from an engine's runs."""

from collections.abc import Iterator

import numpy as np

from simlab.advice.closed_form import untimed_for
from simlab.advice.forecast import Forecast, all_accepted, has_speedups, hides_steps
from simlab.core.notes import Note
from simlab.drafters.methods import drafts_of, may_skip_steps
from simlab.engines.run import Run
from simlab.hardware.caveats import pairing_caveats, profile_caveats
from simlab.hardware.profile import Profile

_SMALL_SAMPLE = 30  # Fewer rounds than this are a small sample.
_LARGE_FIXED_SHARE = 0.9


def _length_varied(run: Run, forecast: Forecast) -> Note:
    used = any(run in curve.runs for curve in forecast.curves.values())
    fate = "it is left out" if not used else "these figures are a rough guide" if forecast.rough else "that is kept"
    wanted = "its p-min as --p-min" if run.stated_k else "its n-max as --k and its p-min as --p-min"
    return Note(
        "length-varied",
        f"{run.source} drafted {run.drafted / run.rounds:.2f} tokens a round, which is no fixed length: its length "
        f"varied, as under p-min, and {fate}. Give {wanted}, or --method if n-grams drafted.",
        run.source,
    )


def about_runs(forecast: Forecast) -> Iterator[Note]:
    """Yield notes on what the runs' counts leave open."""
    runs = forecast.case.runs
    for run in runs + forecast.case.plain:
        yield from run.caveats
    for run in runs:
        if not (run.is_static or run.p_min or "setting" in run.assumed or may_skip_steps(run.method)):
            yield _length_varied(run, forecast)
    for run in filter(all_accepted, runs):
        counts = "every drafted token" if "count" in run.assumed else f"{run.accepted:,.0f} of {run.drafted:,.0f}"
        yield Note(
            "all-accepted",
            f"{run.source} counts {counts} as accepted. 100% is a known counting fault: where the target's cache "
            "cannot roll back, llama.cpp has replayed a partly accepted draft and counted only the replay (its "
            "pull request 25682). The speed is real, but the counts may not be, so no other length is advised.",
            run.source,
        )
    if any(map(hides_steps, runs)):
        yield Note(
            "undrafted-steps-unknown",
            "This drafter leaves steps with no draft, and these figures do not count them. Their speed is real, but a "
            "round's tokens and time may be far too high, so no other length is advised. Give the engine's log.",
        )
    if any("acceptance" in run.assumed for run in runs):
        yield Note(
            "no-acceptance",
            "A row with no acceptance gives its measured speed alone. Add a column acceptance_rate or "
            "tokens_per_round, to have the lengths between estimated and the speed explained.",
        )
    if not forecast.curves:
        return
    if not any("count" in run.assumed for run in runs) and (rounds := sum(run.rounds for run in runs)) < _SMALL_SAMPLE:
        text = f"Only {rounds:.0f} drafts were verified, so other prompts may well give another answer."
        yield Note("small-sample", text)
    if not any(run.position_rates for run in runs) and len({run.k for run in runs}) == 1:
        text = "No per-position rates are given, so lengths far from those that ran are less sure."
        yield Note("no-position-rates", text)
    if any(run.tree for run in runs):
        text = "A tree's k is its steps. Other depths are less sure, so only those near a run's are advised."
        yield Note("tree-depths", text)
    if any(drafts_of(run.method) == "block" for run in runs):
        text = "A head that drafts a block in one pass cannot go past the block that it was trained for."
        yield Note("block-limit", text)


def about_profile(profile: Profile, forecast: Forecast) -> Iterator[Note]:
    """Yield notes on how well a profile can price this case."""
    first, size = forecast.case.runs[0], forecast.conditions.batch_size
    curves = forecast.curves.items()
    untimed = [part for one, curve in curves for part in untimed_for(profile, curve, forecast.conditions, one.method)]
    yield from profile_caveats(profile, untimed)
    if size > 1 and profile.prefill_token_ms and not first.streaming:
        text = "With no prompt lengths, the stalls for prefill, which bring a speedup closer to 1, are left out."
        yield Note("stalls-left-out", text)
    yield from pairing_caveats(first.model, first.drafter_model, profile.for_method(first.method or ""))


def _about_missing_times(forecast: Forecast) -> Iterator[Note]:
    runs = forecast.case.runs
    if has_speedups(forecast.table):
        if forecast.main in forecast.curves and any(run.speedup for run in runs):
            text = "These runs give speedups but no time for a token. For the lengths between, give --baseline-tok-s."
            yield Note("no-baseline", text)
    elif forecast.profile:
        text = "A profile prices rounds, and these runs do not give their tokens. Leave out --hardware."
        yield Note("no-acceptance", text)
    elif forecast.case.plain and any(run.is_timed and not run.token_ms for run in runs):
        yield Note(
            "no-time",
            "The runs and their baseline share no figure that shows a speedup. A server that keeps up has the same "
            "throughput either way, so give the time of a token or the latency of both.",
        )
    elif any(run.is_timed for run in runs):
        yield Note(
            "no-baseline",
            "There is no baseline, so no speedup is known. Give the speed with no speculation, as --baseline LOG, "
            "--baseline-tok-s or --target-ms, or give --hardware.",
        )
    else:
        yield Note(
            "no-time",
            "The run's speed is not known, so only its tokens a round are given. For speedups, give --tok-s along with "
            "a baseline, or give --hardware.",
        )


def about_times(forecast: Forecast) -> Iterator[Note]:
    """Yield notes on times that are missing, that disagree, or that leave the fixed cost open."""
    curve = forecast.curves.get(forecast.main)
    if not (curve and curve.has_times):
        yield from _about_missing_times(forecast)
        return
    assert curve.plain_ms
    timed = [run for run in curve.runs if run.round_ms]
    if curve.cost is None:
        for run in timed:
            priced_ms = np.interp(curve.length_of(run), curve.lengths, curve.plain_steps) * curve.plain_ms
            if abs(priced_ms / (run.round_ms or 1) - 1) > 0.1:
                yield Note(
                    "profile-disagrees",
                    f"The profile prices a round of {run.source} at {priced_ms:.1f} ms, but it took "
                    f"{run.round_ms:.1f} ms. To use the log's own times, give --baseline or --target-ms instead.",
                    run.source,
                )
    elif curve.outran_baseline:
        yield Note(
            "outran-baseline",
            "A round took less time than the baseline's single step. Is that the same model, machine and load? "
            "Do the tokens a round count the target's own?",
        )
    elif len({curve.length_of(run) for run in timed}) == 1:
        extra = min(run.round_ms or 0 for run in timed) / curve.plain_ms - 1
        text = "One length cannot tell a round's fixed overhead from each token's cost. "
        if extra > 1 and curve.cost.most_fixed >= _LARGE_FIXED_SHARE * extra:
            text += "These rounds are so slow that most of it may be fixed, and then a shorter draft is slower still."
        else:
            text += "The ranges allow for that."
        yield Note("one-length", text)
