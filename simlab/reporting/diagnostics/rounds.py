"""What the rounds accept: easy and hard tokens, single requests, and the lengths of drafts."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from simlab.core.errors import Unanswerable
from simlab.core.metrics import measure
from simlab.drafters.table import ENDLESS, FIRST, KNOWN, MATCHED
from simlab.policies import Setting, Static
from simlab.policies.traits import role_of
from simlab.reporting.diagnostics.speedups import featured, job_of
from simlab.simulation.counts import ACCEPTED, DEPTH, Rounds
from simlab.simulation.replaying.replayer import Replayer
from simlab.simulation.statistics.comparison import Comparison
from simlab.simulation.statistics.entrants import setting_named
from simlab.simulation.statistics.resampling import Resampler
from simlab.simulation.student import student_t
from simlab.simulation.sweeps.ar_rival import Rival, best_length, twins
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.replay import replayed
from simlab.simulation.sweeps.scoring import Scorer, scorers
from simlab.simulation.sweeps.sweep import same_target

_BINS = 10
_RASTER_REQUESTS, _RASTER_POSITIONS = 64, 256


def rate_interval(resampler: Resampler, hits: np.ndarray, tries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each rate's 95% interval over prompts, from counts [rates, requests]. One prompt gives none.

    It is Student's t with the bootstrap's standard error, kept within 0 and 1.
    """
    if (units := resampler.units) < 2:
        return np.full(len(hits), np.nan), np.full(len(hits), np.nan)
    totals = resampler.totals(tries)
    rates = np.divide(resampler.totals(hits), totals, out=np.full_like(totals, np.nan), where=totals > 0)
    margin = np.nanstd(rates, axis=0) * np.sqrt(units / (units - 1)) * student_t(units - 1, 0.05)
    margin[(tries > 0).sum(1) < 2] = np.nan
    return (rates[0] - margin).clip(0, 1), (rates[0] + margin).clip(0, 1)


def marks_of(replayer: Replayer, row: int) -> pd.DataFrame:
    """Return `position` and `easy` along one request. A token that no round can draft has no row.

    That is so of a head's first token, which the prefill gives, and of the last that the budget allows, unless the
    drafter's guess there was recorded all the same.
    """
    table = replayer.table
    entries = table.entries[table.offsets[row] : table.offsets[row + 1]]
    positions = np.arange(len(entries))
    barred = (positions == table.budget - 1) | ((positions == 0) & (not replayer.drafter.traits.drafts_first_token))
    marks = pd.DataFrame({"position": positions, "easy": (entries[:, MATCHED] > 0).astype(int)})
    return marks[~barred | (entries[:, KNOWN] > 0)]


class EasyTokens:
    """Gathers statistics of easy tokens, which are those where a draft's first token would be right."""

    def __init__(self) -> None:
        self._runs = np.zeros(ENDLESS + 1)
        self._bins: list[np.ndarray] = []  # [3, bins, requests]: tokens, their confidence, and the easy ones.
        self._raster: list[pd.DataFrame] = []

    def add(self, replayer: Replayer, calibrate: bool) -> None:
        table = replayer.table
        easy = table.entries[:, MATCHED] > 0
        edges = np.flatnonzero(np.diff(np.insert(easy, table.offsets, False)))
        self._runs += np.bincount(np.minimum(edges[1::2] - edges[::2], ENDLESS), minlength=ENDLESS + 1)
        for row, name in enumerate(replayer.row_group.ids[: _RASTER_REQUESTS - len(self._raster)]):
            marks = marks_of(replayer, row)
            self._raster.append(
                marks[marks["position"] < _RASTER_POSITIONS].assign(request=len(self._raster) + 1, id=name)
            )
        count, drafted = len(table.offsets) - 1, table.entries[:, KNOWN] > 0
        self._bins.append(np.zeros((3, _BINS, count)))
        if calibrate:
            try:
                values = replayer.signal("confidence")[0][table.entries[drafted, FIRST]]
            except Unanswerable:  # Some requests lack the signal.
                return
            requests = np.repeat(np.arange(count), np.diff(table.offsets))[drafted]
            cells = np.minimum((values * _BINS).astype(int), _BINS - 1) * count + requests
            for sums, weights in zip(self._bins[-1], (None, values, easy[drafted])):
                sums += np.bincount(cells, weights, _BINS * count).reshape(_BINS, count)

    def tables(self, resampler: Resampler) -> dict[str, pd.DataFrame]:
        if not self._raster:
            return {}
        tables = {"easy_raster": pd.concat(self._raster, ignore_index=True)[["request", "id", "position", "easy"]]}
        if self._runs.any():
            lengths = np.flatnonzero(self._runs)
            tables["easy_runs"] = pd.DataFrame({"length": lengths, "runs": self._runs[lengths].astype(int)})
        bins = np.concatenate(self._bins, axis=2)
        if (bins := bins[:, bins[0].any(1)]).size:
            (tokens, confidence, easy), (low, high) = bins.sum(2), rate_interval(resampler, bins[2], bins[0])
            rates = {"confidence": confidence / tokens, "acceptance": easy / tokens, "tokens": tokens}
            tables["calibration"] = pd.DataFrame(rates | {"acceptance_ci_low": low, "acceptance_ci_high": high})
        return tables


_WINDOW_TOKENS = 15  # The moving share of easy tokens is taken over this many.


def _chosen(comparison: Comparison, name: str | None) -> Setting:
    """Return the setting that `name` stands for. By default, that is the fastest policy's best."""
    name = comparison.best if name is None else name.strip()
    spec = comparison.methods.set_index("family")["policy"].get(name, name)
    return setting_named(spec, comparison.policies.values(), comparison.trace, comparison.options)


def along_request(
    comparison: Comparison, request: str | None = None, policy: str | None = None, job: Job | None = None
) -> pd.DataFrame:
    """Return a row for each output token of a request: whether it is easy, and the round that emitted it.

    By default the setting is the fastest policy's best, and the request is a typical one under it: that with the
    median tokens a round, among those of at least half the median length.
    """
    trace, job, setting = comparison.trace, job or job_of(comparison), _chosen(comparison, policy)
    result = replayed(trace, setting, comparison.profile, comparison.options)
    name = result.typical_request if request is None else str(request)
    rounds, (index, row) = result.rounds_of(name, tokens=False), trace.find(name)
    rounds.insert(1, "round", rounds.index + 1)
    rounds["acceptance_rate"] = measure("acceptance_rate", rounds).where(rounds["drafted"] > 0)
    tokens = rounds.loc[rounds.index.repeat(rounds["tokens"])].reset_index(drop=True)
    easy = pd.Series(np.nan, tokens.index)
    if job.drafter.has_table:
        replayer = Scorer(job, trace.row_group(index, job.columns_for([])), index).replayers(Static())[0]
        easy = marks_of(replayer, row).set_index("position")["easy"].reindex(tokens.index)
    first = {"request": result.requests["id"].tolist().index(name) + 1, "id": name, "position": tokens.index}
    marks = {"easy": easy.astype("Int64"), "rate": easy.rolling(_WINDOW_TOKENS, center=True, min_periods=1).mean()}
    labels = {"policy": setting.spec, "fidelity": result.requests["fidelity"].iloc[first["request"] - 1]}
    return pd.DataFrame(first | marks | labels).join(tokens.drop(columns="id"))


def _rival(comparison: Comparison, other: Comparison) -> Rival | None:
    """Return the other's best static length, if it is a draft model's on this target and prompts, priced alike."""
    alike = other.profile == comparison.profile and comparison.options == replace(
        other.options, drafter=comparison.options.drafter
    )
    if not alike or not Job(other.trace.header, other.options).drafter.traits.is_draft_model:
        return None
    rows, static = twins(comparison.trace, other.trace), other.sweep[other.sweep["role"] == "static"]
    if (rows < 0).any() or not same_target(comparison.trace, other.trace):
        return None
    return best_length(static["policy"].tolist(), other.plain_ms, other.request_ms[static.index], rows)


def win_by_request(comparison: Comparison, others: Iterable[Comparison] = ()) -> pd.DataFrame:
    """Return each request's speedup under each policy's best setting, over that of a draft model's best length.

    The draft model is the fastest of the comparison's own and the `others` that have its target, prompts, profile and
    options. With none, the table is empty. The fastest policy comes first.
    """
    rivals = [(rival, other) for other in (comparison, *others) if (rival := _rival(comparison, other))]
    if not rivals:
        return pd.DataFrame()
    (rival, owner), trace, sweep = max(rivals, key=lambda pair: pair[0].speedup), comparison.trace, comparison.sweep
    ids = [name for part in trace.outlines() for name in part.ids]
    rows = sweep[sweep["policy"].isin(comparison.methods["policy"]) & (sweep["role"] != "bound")]
    parts = []
    for place, row in rows.sort_values("speedup", ascending=False, kind="stable").iterrows():
        if owner is not comparison or row["policy"] != rival.policy:
            speedups = comparison.plain_ms / comparison.request_ms[place]
            labels = {"id": ids, **row[["family", "policy", "fidelity", "pricing"]], "speedup": speedups}
            labels["fidelity"] = "estimated" if owner.trace.header.synthetic else row["fidelity"]
            theirs = {"ar_trace": owner.trace.name, "ar_policy": rival.policy, "ar_speedup": rival.speedups}
            parts.append(pd.DataFrame(labels | theirs | {"win_over_ar": speedups / rival.speedups}))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


_BANDED = 64  # This many draft positions get an interval, so each request's counts are kept for them.


def _at_least(counts: np.ndarray) -> np.ndarray:
    """Turn counts of each value from 0 on, along the first axis, into counts of reaching each value from 1 on."""
    return np.cumsum(counts[::-1], axis=0)[::-1][1:]


class _LengthCounts:
    """Counts one policy's rounds by the tokens that were drafted, accepted and judged (up to the first wrong one)."""

    def __init__(self, policy: Setting) -> None:
        self._labels = {"family": policy.name, "policy": policy.spec}
        self._counts = np.zeros((3, ENDLESS + 1))
        self._by_request: list[np.ndarray] = []  # [2, lengths, requests]: the accepted and the judged.

    def add(self, rounds: Rounds) -> None:
        drafted, accepted, count = rounds.log[:, DEPTH], rounds.log[:, ACCEPTED], len(rounds.offsets) - 1
        judged, requests = np.minimum(accepted + 1, drafted), np.repeat(np.arange(count), np.diff(rounds.offsets))
        self._counts += [np.bincount(values, minlength=ENDLESS + 1) for values in (drafted, accepted, judged)]
        by_request = np.zeros((2, _BANDED + 1, count), np.int32)
        for counts, values in zip(by_request, (accepted, judged)):
            np.add.at(counts, (np.minimum(values, _BANDED), requests), 1)
        self._by_request.append(by_request)

    def shares(self) -> pd.DataFrame:
        size = np.flatnonzero(self._counts[0])[-1] + 1
        drafted, accepted = self._counts[:2, :size] / self._counts[0].sum()
        return pd.DataFrame(self._labels | {"length": np.arange(size), "drafted": drafted, "accepted": accepted})

    def by_position(self, resampler: Resampler) -> pd.DataFrame:
        passed, reached = map(_at_least, self._counts[1:])
        size = np.count_nonzero(reached)
        passed, reached = passed[:size], reached[:size]
        rates = {"reached": reached, "conditional": passed / reached, "of_rounds": passed / self._counts[0].sum()}
        table = pd.DataFrame(self._labels | {"position": np.arange(size) + 1} | rates)
        hits, tries = (_at_least(counts)[:size] for counts in np.concatenate(self._by_request, axis=2))
        low, high = rate_interval(resampler, hits, tries) if size else ([], [])
        return table.assign(
            conditional_ci_low=pd.Series(low, dtype=float), conditional_ci_high=pd.Series(high, dtype=float)
        )


def round_statistics(
    comparison: Comparison, job: Job, request: str | None = None, policy: str | None = None, with_easy: bool = True
) -> dict[str, pd.DataFrame]:
    """Return the tables lengths, by_position and along_request. `with_easy` adds those of `EasyTokens`."""
    lengths, easy = [(setting, _LengthCounts(setting)) for setting in featured(comparison)], EasyTokens()
    calibrate = "confidence" in job.drafter.signals and not job.drafter.traits.is_log
    columns = job.columns_for([setting for setting, _ in lengths], ("confidence",) if calibrate else ())
    for scorer in scorers(job, comparison.trace.row_groups(columns)):
        if with_easy and job.drafter.has_table:
            easy.add(scorer.replayers(Static())[0], calibrate)
        for setting, counts in lengths:
            counts.add(scorer.rounds(setting))
    positions = [counts.by_position(comparison.resampler) for setting, counts in lengths if role_of(setting) != "bound"]
    return {
        "lengths": pd.concat([counts.shares() for _, counts in lengths]),
        "by_position": pd.concat(positions),
        "along_request": along_request(comparison, request, policy, job),
        **easy.tables(comparison.resampler),
    }
