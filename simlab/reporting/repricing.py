"""A setting's time as a formula in four costs, which the page works out again as the reader moves them.

The formula's factors are not derived by hand. Each setting is priced as `sweep` prices it, on a few probe profiles,
and the factors are solved for. Three more check the formula to one part in a million,
so a setting that does not follow it is never shown, and the page has no rule of pricing that could disagree with
`sweep`.

A range is no such formula. The page has each setting's range at the profile's own costs, and for other costs the widest
that any probe has, both as shares of the speedup.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simlab.hardware.profile import Profile, load_profile, verify_token_ms_of, what_if
from simlab.policies import Setting
from simlab.reporting.cases import Case
from simlab.reporting.summaries import Priced, can_summarise
from simlab.simulation.sums import AT, SUMS, figures, price_shares
from simlab.simulation.sweeps.job import Job, in_replay_order
from simlab.simulation.sweeps.running import score_trace
from simlab.simulation.sweeps.workers import workers
from simlab.traces.trace import in_group

_TOLERANCE = 1e-6


class Point(NamedTuple):
    """The four costs, named as `sweep` names them."""

    draft_ms: float
    target_ms: float
    verify_token_ms: float
    overhead_ms: float

    @property
    def terms(self) -> list[float]:
        """The terms that the factors multiply. explorer.js has the same list.

        The last is for a tree's step, which is estimated from the verify curve where a profile has not timed it.
        """
        return [1.0, *self, self.draft_ms * self.verify_token_ms / self.target_ms]


# These are multiples of the profile's target_ms. The first fix the factors, and the others check them far from there.
_SOLVING = [(1, 2, 1, 1), (2, 2, 1, 1), (1, 4, 1, 1), (1, 2, 2, 1), (1, 2, 1, 2), (2, 2, 2, 1)]
_CHECKING = [(0, 0.05, 0, 0), (0.01, 4, 0.001, 0)]


def point_of(profile: Profile) -> Point:
    return Point(profile.draft_ms or 0.0, profile.target_ms, verify_token_ms_of(profile), profile.round_overhead_ms)


def _points(profile: Profile) -> list[Point]:
    return [Point(*(share * profile.target_ms for share in shares)) for shares in _SOLVING + _CHECKING]


def _probes(profile: Profile) -> list[Profile]:
    """Return the profiles on which a formula is solved and checked. The last is the profile as it stands."""
    moved = (
        what_if(load_profile(profile, draft_ms=at.draft_ms, target_ms=at.target_ms), at.verify_token_ms, at.overhead_ms)
        for at in _points(profile)
    )
    return [*moved, profile]


def _solved(profile: Profile, token_ms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve times [settings, probes] for factors [settings, terms], and say which settings pass the check."""
    terms, count = np.array([at.terms for at in [*_points(profile), point_of(profile)]]), len(_SOLVING)
    factors = np.linalg.solve(terms[:count], token_ms[:, :count].T).T
    factors[np.abs(factors) * terms[0] < 1e-9 * token_ms[:, :1]] = 0  # This is rounding error.
    return factors, np.isclose(factors @ terms.T, token_ms, rtol=_TOLERANCE, atol=0).all(1)


class Formulas(NamedTuple):
    """The formulas for a token's milliseconds under one profile."""

    plain: np.ndarray  # [terms]: the factors of plain decoding.
    factors: np.ndarray  # [settings, terms]
    holds: np.ndarray  # [settings]
    shares: np.ndarray  # [settings, 4]: the range's ends over the speedup, at the profile's own costs and at any.


def _formulas(
    profile: Profile, plain_ms: np.ndarray, token_ms: np.ndarray, low: np.ndarray, high: np.ndarray
) -> Formulas:
    """Solve the formulas from the probes' times of plain decoding [probes] and of the settings [settings, probes]."""
    (plain, plain_holds), (factors, holds) = _solved(profile, plain_ms[None]), _solved(profile, token_ms)
    return Formulas(
        plain[0], factors, holds & plain_holds, np.column_stack([low[:, -1], high[:, -1], low.min(1), high.max(1)])
    )


class Repricer:
    """Prices a case's `settings` again. Group 0 is all the requests, and those of its summaries follow."""

    def __init__(self, case: Case, settings: list[Setting], profiles: list[Profile]) -> None:
        self._given, self._options, self._settings = case.given, case.comparison.options, settings
        self._profiles, self._probes = profiles, [_probes(profile) for profile in profiles]
        self._groups, self._traces = list(case.summaries.groups), {0: case.comparison.trace}
        self._jobs: dict[tuple[int, ...], Job] = {}  # Each job keeps its prices.
        job = Job(self._given.header, self._options)
        self._summarised = np.flatnonzero([can_summarise(job, setting) for setting in settings])
        if len(self._summarised):
            self._summaries = case.summaries.of([settings[row] for row in self._summarised])

    def _from_summaries(self, rows: np.ndarray, places: list[int], group: int, size: int) -> tuple[np.ndarray, Priced]:
        if (key := (size, *places)) not in self._jobs:
            probes = [probe for place in places for probe in self._probes[place]]
            self._jobs[key] = Job(self._given.header, replace(self._options, batch_size=size), probes, self._traces[0])
        plain_ms, *columns = self._summaries.priced(self._jobs[key], group or None)
        wanted = np.searchsorted(self._summarised, rows)
        return rows, Priced(plain_ms, *(column[wanted] for column in columns))

    def _from_replay(self, rows: np.ndarray, places: list[int], group: int, size: int) -> tuple[np.ndarray, Priced]:
        """Replay the group as a trace of its own, as a sweep does. Leave out the rows that it cannot answer."""
        if group not in self._traces:
            self._traces[group] = in_replay_order(in_group(self._given, self._groups[group - 1]), self._options)
        settings, options = [self._settings[row] for row in rows], replace(self._options, batch_size=size)
        probes = [probe for place in places for probe in self._probes[place]]
        with workers() as pool:
            scores = score_trace(self._traces[group], settings, probes, options, pool, skip=True)
        answered = [at for at in range(len(rows)) if at not in scores.refused]
        sums = scores.sums[answered]
        metrics = figures(sums[:, 0], [scores.job.is_modelled(scores.policies[at]) for at in answered])
        plain_ms, token_ms = (sums[..., AT[name]] / sums[..., AT["tokens"]] for name in ("baseline_ms", "total_ms"))
        facts = (metrics[name] for name in ("fidelity", "tokens_per_round", "longest_drafted"))
        shares = price_shares(dict(zip(SUMS, np.moveaxis(sums, -1, 0))), options.with_prefill)
        plain_ms = plain_ms[0] if answered else np.ones(len(probes))
        return rows[answered], Priced._make((plain_ms, token_ms, *facts, *shares))

    def formulas(
        self, rows: np.ndarray, places: list[int], group: int, size: int
    ) -> tuple[np.ndarray, Priced, list[Formulas]]:
        """Return those of the `rows` that the group answers at this batch size, their figures, and their formulas.

        There are formulas for each of the profiles at these `places`.
        """
        quick = np.isin(rows, self._summarised)
        ways = ((self._from_summaries, rows[quick]), (self._from_replay, rows[~quick]))
        answered, parts = zip(*(way(chosen, places, group, size) for way, chosen in ways if len(chosen)))
        order = np.argsort(rows := np.concatenate(answered))
        priced = Priced(parts[0].plain_ms, *(np.concatenate(column)[order] for column in list(zip(*parts))[1:]))
        by_probe = priced.plain_ms, priced.token_ms, priced.low_share, priced.high_share
        times = zip(*(np.split(values, len(places), axis=-1) for values in by_probe))
        return rows[order], priced, [_formulas(self._profiles[place], *parts) for place, parts in zip(places, times)]


def unbeaten(factors: np.ndarray) -> np.ndarray:
    """Return the rows that may be the fastest somewhere. Of equal rows, the first is kept.

    No term is negative, so a row that has no smaller factor than another row is never the fastest.
    """
    order = np.argsort((rounded := factors.astype(np.float32)).sum(1, dtype=float), kind="stable")
    covers = np.tri(len(order), k=-1, dtype=bool)  # [row, an earlier one]: whether no factor of that one is larger
    for column in np.ascontiguousarray(rounded[order].T):
        covers &= column <= column[:, None]
    return np.sort(order[~covers.any(1)])
