"""Paired bootstrap intervals over prompts, and tuning that never scores a prompt that it was tuned on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from simlab.simulation.choice import Candidate, Estimate, choose
from simlab.simulation.student import student_t

if TYPE_CHECKING:
    import pandas as pd

RESAMPLES = 1000
FOLDS = 5
_MOST_UNITS = 2000  # More prompts than this are resampled in random bundles, which leaves the variance as it is.


def interval(resampled: np.ndarray, units: int, comparisons: int = 1) -> np.ndarray:
    """Return the value and the ends of its 95% interval as [3, ...], from ratios [1 + resamples, ...].

    The interval is Student's t on the log scale, with the bootstrap's standard error. With several `comparisons` it
    holds for all of them at once (Bonferroni). One prompt gives no interval.
    """
    value, factor = resampled[0], np.nan
    if units > 1:
        error = np.log(resampled[1:]).std(0) * np.sqrt(units / (units - 1))
        factor = np.exp(error * student_t(units - 1, 0.05 / comparisons))
    return np.array([value, value / factor, value * factor])


class Resampler:
    """Seeded resamples of the prompts. The same ones serve every setting, so that differences are paired.

    `prompts` has a key for each request. Requests with the same key, such as the turns of a chat, are not
    independent, so they are resampled together and share a fold.
    """

    def __init__(self, requests: int, seed: int, resamples: int = RESAMPLES, prompts: np.ndarray | None = None) -> None:
        random = np.random.default_rng(seed)
        numbers: dict[object, int] = {}
        keys = range(requests) if prompts is None else prompts.tolist()
        prompt_of = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        self.prompts = int(prompt_of.max()) + 1
        self.units = min(self.prompts, _MOST_UNITS)
        self._unit_of = random.permutation(self.prompts)[prompt_of] % self.units
        self._fold_of = np.arange(self.units) % min(FOLDS, self.units)
        draws = random.multinomial(self.units, np.full(self.units, 1 / self.units), resamples)
        self._weights = np.vstack([np.ones(self.units), draws])  # Row 0 is the data as they are.

    def _by_unit(self, values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(self._unit_of, row, self.units) for row in np.atleast_2d(values)], axis=1)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Return the sums of values [settings, requests] in each resample, as [1 + resamples, settings]."""
        return self._weights @ self._by_unit(values)

    def cross_fit(self, request_ms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Score each fold under the setting that is fastest on the others, and tune every resample afresh.

        From times [settings, requests], return the total time [1 + resamples] and the setting of each request.
        """
        by_unit = self._by_unit(request_ms)
        members = [self._fold_of == fold for fold in range(self._fold_of.max() + 1)]
        folds = np.stack([self._weights[:, member] @ by_unit[member] for member in members])
        chosen = (folds.sum(0) - folds if len(folds) > 1 else folds).argmin(-1)
        return np.take_along_axis(folds, chosen[..., None], -1).sum(0)[:, 0], chosen[self._fold_of[self._unit_of], 0]

    def ratio(self, above: np.ndarray, below: np.ndarray, comparisons: int = 1) -> Estimate:
        """Return a ratio of totals, with its `interval`."""
        return Estimate(*interval(above / below, self.units, comparisons).tolist())


def widen(estimate: Estimate, low_share: float, high_share: float) -> Estimate:
    """Widen an interval by a result's fidelity. The shares are its speedup_low and speedup_high over its speedup."""
    return Estimate(estimate.value, estimate.low * low_share, estimate.high * high_share)


_Name = TypeVar("_Name")
_ROUNDING = 1e-6  # A speedup is uncertain by this share, as the times of requests are kept in single precision.


class HeldOut(NamedTuple):
    """The held-out speedup of one policy family, in each resample.

    Two of these are paired if they come from the same prompts, in the same order and with the same seed. Otherwise
    their resamples are unrelated, and an interval between them is that of two independent samples.
    """

    speedups: np.ndarray  # The first is of the prompts as they are, and one for each resample follows.
    units: int  # This many prompts, or bundles of them, were resampled.
    low_share: float  # These two are the ends of the fidelity's range, over the speedup.
    high_share: float
    tuned_on_all: float  # This is the speedup of the setting chosen in hindsight.

    @property
    def speedup(self) -> Estimate:
        return widen(Estimate(*interval(self.speedups, self.units).tolist()), self.low_share, self.high_share)

    def over(self, other: "HeldOut", comparisons: int = 1) -> Estimate:
        """Return how many times as fast this family is as the other."""
        ratio = Estimate(*interval(self.speedups / other.speedups, min(self.units, other.units), comparisons).tolist())
        if other is self:
            return ratio
        return widen(ratio, self.low_share / other.high_share, self.high_share / other.low_share)

    def beats(self, other: "HeldOut", comparisons: int) -> bool:
        """Return whether this family is faster beyond noise, in one of so many comparisons.

        Tuning on fewer prompts costs the other a little, so this one must also beat the other's best in hindsight.
        """
        ahead = self.speedups[0] > other.tuned_on_all * (1 + _ROUNDING)
        return bool(ahead and self.over(other, max(comparisons, 1)).low > 1)


def best_and_ties(entrants: Mapping[_Name, HeldOut]) -> tuple[_Name, list[_Name]]:
    """Return the fastest entrant, and those that it does not beat beyond noise. Of equals, the first given leads."""
    choice = choose(
        [Candidate(name, round(entrant.speedups[0] / _ROUNDING) * _ROUNDING) for name, entrant in entrants.items()],
        beats=lambda best, other: entrants[best.key].beats(entrants[other.key], len(entrants) - 1),
    )
    return choice.best.key, [tie.key for tie in choice.ties]


def pairs_of(families: Mapping[str, HeldOut], comparisons: int) -> "pd.DataFrame":
    """Return a row for each ordered pair of policy families."""
    import pandas as pd

    rows = [
        (name, other, *first.over(second), first.beats(second, comparisons))
        for name, first in families.items()
        for other, second in families.items()
        if other != name
    ]
    return pd.DataFrame(rows, columns=["family", "other", "ratio", "ratio_ci_low", "ratio_ci_high", "beats"])
