"""Spares a long trace the usual settings that a sample of it shows to be slow.

The usual grids have some 1,900 settings, and most are far from their policy's best. So they first run on a sample of
the requests. Each policy's best setting there goes on to the whole trace, and so does any whose interval
lets it be 0.2% faster than that under some profile. No figure of a report comes from the sample: it decides
only what is replayed.

Requests are drawn in proportion to their tokens, so a few long ones that take most of the time are not missed. Fixed
lengths, trees, settings that the user gave and policies that learn from request to request always go on.
"""

import numpy as np
import pandas as pd

from simlab.hardware.profile import Profile
from simlab.policies.traits import role_of
from simlab.simulation.options import Options
from simlab.simulation.statistics.entrants import Entrants
from simlab.simulation.statistics.resampling import Resampler, interval
from simlab.simulation.sweeps.folds import in_folds
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.results import parameter_column, table_of
from simlab.simulation.sweeps.running import score_trace
from simlab.simulation.sweeps.workers import workers
from simlab.traces import Trace
from simlab.traces.trace import chat_keys

_SAMPLE_TOKENS = 32_000
_FEWEST_DRAWS = 100  # With this many, a kind of request that holds 5% of the tokens is missed once in 170 times.
_LARGEST_SHARE = 0.2  # A sample with more of the trace's tokens than this would save too little.
_SURENESS = 10  # A setting is dropped on an interval that would hold for this many comparisons at once.
_TOLERANCE = 0.002  # A setting that can be no more than this share faster than the sample's best is not worth trying.
_OTHER_COSTS = np.array([1 / 4, 1, 4])  # The explorer needs what would win if costs were so many times theirs.


def contenders(rows: pd.DataFrame, scales: np.ndarray) -> pd.Index:
    """Return the rows of a sweep that are their policy's best as drafting gets cheaper or dearer by these factors.

    A dear drafter favours short drafts, as a large batch does, and so does a charge on each drafted token.
    """
    rest_ms = rows["total_ms"] - rows["drafter_ms"]
    drafted_ms = rows["drafted"] * rows["baseline_ms"] / rows["tokens"] / 16
    times = [rest_ms + scale * rows["drafter_ms"] for scale in scales]
    times += [rows["total_ms"] + scale * drafted_ms for scale in scales]
    return pd.Index(pd.concat(times, axis=1, ignore_index=True).groupby(rows["family"]).idxmin().to_numpy().ravel())


def _sample_weights(trace: Trace, seed: int) -> np.ndarray | None:
    """Return the weight of each request in the sample, which is 0 for most. A short trace has no sample."""
    tokens = np.concatenate([part.tokens for part in trace.outlines()])
    shares = tokens / tokens.sum()
    draws = max(_FEWEST_DRAWS, round(_SAMPLE_TOKENS / (tokens @ shares)))
    drawn = np.random.default_rng(seed).multinomial(draws, shares)
    return drawn / np.maximum(tokens, 1) if shares[drawn > 0].sum() <= _LARGEST_SHARE else None


def screened(trace: Trace, entered: Entrants, profiles: list[Profile], options: Options) -> Entrants:
    """Return the entrants that go on to the whole trace, which is in replay order."""
    job, given = Job(trace.header, options), {wanted[0].spec for wanted in entered.needed if len(wanted) == 1}
    places = [
        place
        for place, setting in enumerate(entered.settings)
        if setting.name in entered.usual and role_of(setting) == "dynamic" and not job.in_order(setting)
    ]
    if not places or job.drafter.traits.is_log or (weights := _sample_weights(trace, options.seed)) is None:
        return entered
    sample, settings = trace.take(np.flatnonzero(weights).tolist()), in_folds(entered.settings, trace, options)
    with workers() as pool:
        scores = score_trace(
            sample, [settings[at] for at in places], profiles, options, pool, by_request=True, skip=True
        )
    answered = [row for row in range(len(places)) if row not in scores.refused]
    if not answered or scores.request_ms is None:
        return entered
    table, resampler = (
        table_of(scores, trace.name),
        Resampler(len(sample), options.seed, prompts=chat_keys(sample)),
    )
    goes_on = table["policy"].iloc[: len(answered)].isin(given).to_numpy(copy=True)
    # A setting with no cap may draft past the recording in another request, so none is dropped for losing to one.
    capless = table[parameter_column("max")].iloc[: len(answered)].isna()
    for index in range(len(profiles)):
        rows = table.iloc[index * len(answered) : (index + 1) * len(answered)].reset_index(drop=True)
        totals = resampler.totals(scores.request_ms[answered, index] * weights[weights > 0])
        best = pd.Series(totals[0]).mask(capless, np.finfo(float).max).groupby(rows["family"]).transform("idxmin")
        goes_on |= ~(interval(totals / totals[:, best], resampler.units, _SURENESS)[1] > 1 - _TOLERANCE)
        goes_on[best] = True
        goes_on[contenders(rows, _OTHER_COSTS)] = True
    dropped = {places[row] for row, stays in zip(answered, goes_on) if not stays}
    kept = [setting for place, setting in enumerate(settings) if place not in dropped]
    return entered._replace(settings=kept, screened_out=table.iloc[: len(answered)][~goes_on])
