"""The one way to pick a setting. `recommend`, `advise`, `tune` and `compare` all score candidates and call `choose`.

Their evidence differs, so each passes its own rule for what counts as a tie, as a named argument.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

EQUAL = 1e-10  # Speedups that differ by this share are equal, as the same rounds may add up with other rounding.
NEVER = math.inf  # This is the margin of a candidate that cannot pay, such as one that never drafts.
MOST_REGRET = 0.01  # At the low ends of the ranges, a chosen setting loses at most this share to the surest one.
_LEAST_GAIN = 0.05  # A smaller gain than this is not worth another measurement.

Verdict = Literal["pays", "loses", "open"]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Candidate(NamedTuple):
    """One setting, with its score."""

    key: Any  # The caller finds the setting again by this.
    speedup: float
    low: float | None = None  # These are the ends of the speedup's range, or None if it has none.
    high: float | None = None
    measured: bool = False  # This is true if the setting really ran, and was not only estimated.
    margin: float = 0.0  # The setting pays only if it beats plain decoding by this share, which allows for noise.

    @property
    def assured(self) -> float:
        return self.speedup if self.low is None else self.low

    @property
    def cautious(self) -> float:
        """The speedup halfway down its range, since the best of many estimates is usually too high."""
        return (self.speedup + self.assured) / 2


class Choice(NamedTuple):
    """The outcome of `choose`. If no candidate is sure to pay, `best` is the fastest one."""

    best: Candidate
    verdict: Verdict
    ties: list[Candidate]  # These may be as good as the best. The fastest is first.
    fastest: Candidate  # This has the highest figure, though its range may have kept it from being the best.

    @property
    def pays(self) -> bool:
        return self.verdict == "pays"


def verdict_words(row: Any) -> str:
    """Say whether a result's row beats plain decoding across its whole range, in words that follow "speculation"."""
    verdict = choose([Candidate(None, row["speedup"], row["speedup_low"], row["speedup_high"])]).verdict
    return {"pays": "pays", "loses": "does not pay", "open": "may or may not pay"}[verdict]


def fastest_first(speedups: Iterable[float]) -> np.ndarray:
    """Return the indices of these speedups in descending order. The first of equals leads, and NaN comes last."""
    values = np.nan_to_num(np.asarray(speedups, float), nan=-np.inf)
    first, order = np.argmax(values >= values.max() * (1 - EQUAL)), np.argsort(-values, kind="stable")
    return np.append(first, order[order != first])


def choose(
    candidates: Sequence[Candidate],
    *,
    tie_within: float | None = None,
    beats: Callable[[Candidate, Candidate], bool] | None = None,
    measured_within: float = 0.0,
    most_regret: float = MOST_REGRET,
) -> Choice:
    """Pick the candidate to run.

    It must beat plain decoding across its whole range, and its low end must lie within the share `most_regret` of the
    highest low end. So a setting never wins on a cost that nobody timed. The fastest such candidate is the best, unless
    a measured one lies within the share `measured_within` of it.

    With no such candidate, the verdict is open if each of the leading ones may still pay well. One that is known not to
    speaks for the others.

    Another candidate ties with the best if it lies within the share `tie_within`, or if `beats(best, other)` is false.
    """
    ranked = [candidates[index] for index in fastest_first([candidate.speedup for candidate in candidates])]
    paying = [one for one in ranked if one.assured > 1 + one.margin]
    best = fastest = next((one for one in ranked if one.margin != NEVER), ranked[0])
    verdict: Verdict = "loses"
    if paying:
        surest = max(one.assured for one in paying)
        sound = [one for one in paying if one.assured >= (1 - most_regret) * surest]
        bar, verdict = (1 - measured_within) * sound[0].speedup, "pays"
        best = next((one for one in sound if one.measured and one.speedup > bar), sound[0])
    elif best.margin != NEVER:
        leading = [one for one in ranked if one.margin != NEVER and one.speedup * (1 + _LEAST_GAIN) >= best.speedup]
        verdict = "open" if all((one.high or 0) > 1 + _LEAST_GAIN for one in leading) else "loses"

    def ties(other: Candidate) -> bool:
        if paying and other.assured / other.speedup < (1 - _LEAST_GAIN) * best.assured / best.speedup:
            return False  # It is far less sure than the best.
        if tie_within is not None and other.speedup >= (1 - tie_within) * best.speedup:
            return True
        return beats is not None and not beats(best, other)

    return Choice(best, verdict, [other for other in ranked if other is not best and ties(other)], fastest)
