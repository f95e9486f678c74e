"""Predicts every draft length of one drafter and setting from its runs at some lengths.

The range combines these causes of doubt, as the root of the sum of their squares:

- The shape of acceptance: It covers every fade and spread that fits the runs nearly as well as the best.
- The overhead and the bend: It covers these likewise. The dearer a drafted token seems, the more of its cost may really
  be fixed overhead. As that cost nears a plain step, all of it may be.
- Jumps in an engine's cost, where it changes kernels: They add 12% at twice or half the length of a run, and more
  further off.
- A knee in the cost, past the longest run: Each further token may cost 0.45 of a plain step, as it does on an Apple M4
  once a pass waits on arithmetic. This lowers the low end alone, where it is more than the jumps. It is left out for
  vLLM and SGLang, for trees, and where requests ran together.
- Chance: It adds 1.5 over the square root of the number of rounds, and 1.5% for the timing.

A rough guess has a further 20% on each side. Under `--hardware`, the range of the profile's own times takes the place
of those for the cost.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from simlab.advice.fitting import (
    AcceptanceFit,
    Accepted,
    Band,
    CostFit,
    Prior,
    Priors,
    fit_acceptance,
    fit_cost,
    power_curve,
)
from simlab.core.metrics import SPEEDUPS
from simlab.engines.run import Run
from simlab.simulation.counts import independent_tokens

if TYPE_CHECKING:
    import pandas as pd

_TIMING_NOISE = 0.015  # This is the only uncertainty at a length that ran for long.
_NO_FADE = Prior(0, 0.3)
_ROUGH = 0.2  # This is the further uncertainty of a curve whose runs do not show what they drafted.
# Where a pass turns from waiting on memory to waiting on arithmetic, as on an Apple M4, each further token may cost
# this many plain steps, however little the tokens before it did.
_DEAR_TOKEN = 0.45
_UNRUN_TREE = 0.1  # This is the further uncertainty of a tree at a depth that did not run.

# It returns a mean step's time in plain steps, as [its figure, its least and its most, lengths].
StepPricer = Callable[["Curve"], np.ndarray]
Table = dict[str, np.ndarray]  # These are columns by their names. A DataFrame for each of many cases would be slow.


@dataclass(eq=False)
class Curve:
    """The figures at each draft length, from `runs` that share a drafter, a load and all settings but the length.

    With `cut_short`, drafts may end before k, as under p-min. With `rough`, the runs' lengths varied for a reason that
    is not known, so each stands in for a fixed length at its mean.
    """

    runs: list[Run]
    lengths: np.ndarray
    priors: Priors
    plain_ms: float | None = None
    pricing: StepPricer | None = None
    _: KW_ONLY
    cut_short: bool = False
    rough: bool = False

    @cached_property
    def timed(self) -> list[Run]:
        """The runs whose times the cost is fitted to. There are none without a baseline, or where a profile prices."""
        return [run for run in self.runs if run.token_ms] if self.plain_ms and not self.pricing else []

    @cached_property
    def acceptance(self) -> AcceptanceFit:
        log_fade = _NO_FADE if self.cut_short else self.priors.log_fade  # A cut-off drops the tokens that would fade.
        fit = fit_acceptance(self._pooled("accepted"), self.lengths, log_fade, self.priors.spread)
        if not self.is_textbook:
            return fit
        chance = self.runs[0].accepted / self.runs[0].rounds
        accepted, (_, low, high) = independent_tokens(chance, self.lengths) - 1, fit.accepted
        band = Band(accepted, np.minimum(low, accepted), np.maximum(high, accepted))
        return AcceptanceFit(band, chance**self.lengths, 1.0)

    @property
    def is_textbook(self) -> bool:
        """Whether all that is known is one token's chance, with no method and no run. Each token then has that."""
        first, *others = self.runs
        return not (others or self.priors.drafts or first.token_ms) and first.k == 1 and "count" in first.assumed

    @cached_property
    def drafted(self) -> np.ndarray:
        """A draft's mean length. A token passes a cut-off, or does not, much as it is accepted or is not."""
        if not self.cut_short:
            return self.lengths.astype(float)
        fit = fit_acceptance(self._pooled("drafted"), self.lengths, _NO_FADE, self.priors.spread)
        return np.maximum(fit.accepted.value, self.acceptance.accepted.value)

    @property
    def has_times(self) -> bool:
        return bool(self.pricing or self.timed)

    @property
    def outran_baseline(self) -> bool:
        """Whether a round took less than a plain step, which says nothing of what a longer draft would cost."""
        return any((run.round_ms or 0) < (self.plain_ms or 0) for run in self.timed)

    def length_of(self, run: Run) -> float:
        return max(run.drafted / run.rounds, 1) if self.rough else run.k

    @cached_property
    def _groups(self) -> dict[float, list[Run]]:
        return self._by_length(self.runs)

    def _by_length(self, runs: Sequence[Run]) -> dict[float, list[Run]]:
        groups: dict[float, list[Run]] = {}
        for run in sorted(runs, key=self.length_of):
            groups.setdefault(self.length_of(run), []).append(run)
        return groups

    def _pooled(self, count: str) -> list[Accepted]:
        pooled = []
        for length, runs in self._groups.items():
            rounds, longest = sum(run.rounds for run in runs), max(runs, key=lambda run: run.rounds)
            rates = longest.position_rates if count == "accepted" and not self.rough else ()
            per_round = sum(getattr(run, count) for run in runs) / rounds
            scale = per_round / sum(rates) if sum(rates) else 1
            pooled.append(Accepted(length, per_round, rounds, [rate * scale for rate in rates]))
        return pooled

    def _per_token(self, count: Callable[[Run], float]) -> np.ndarray:
        """Return a count for each token emitted, at each length. It is interpolated between runs, and held beyond."""
        shares = [sum(map(count, runs)) / tokens for runs, tokens in zip(self._groups.values(), self._emitted)]
        return np.interp(self.lengths, list(self._groups), shares)

    @cached_property
    def _emitted(self) -> list[float]:
        return [sum(run.steps * run.tokens_per_round for run in runs) for runs in self._groups.values()]

    def _steps(self, accepted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return this drafter's rounds, and all the steps, for each token emitted.

        The text that it drafts for takes more or fewer rounds as the length changes. The rest keeps its steps.
        """
        rounds = self._per_token(lambda run: run.rounds + run.accepted) / (1 + accepted)
        return rounds, rounds + self._per_token(lambda run: run.steps - run.rounds)

    @cached_property
    def tokens(self) -> Band:
        """The mean tokens that a step emits, over all steps."""
        return Band(*(1 / self._steps(np.array(self.acceptance.accepted))[1]))

    @cached_property
    def drafting_share(self) -> np.ndarray:
        """The share of all steps that verify this drafter's draft."""
        rounds, steps = self._steps(self.acceptance.accepted.value)
        return rounds / steps

    @cached_property
    def other_drafts(self) -> tuple[np.ndarray, float]:
        """The share of steps that verify a stacked drafter's draft, and the mean length of such a draft."""
        others = [other for run in self.runs for other in run.stacked]
        length = sum(other.drafted for other in others) / (sum(other.rounds for other in others) or 1)
        return self._per_token(lambda run: sum(other.rounds for other in run.stacked)) * self.tokens.value, length

    @cached_property
    def cost(self) -> CostFit | None:
        """The fit of a mean step's time to the runs' measured times, if there are any."""
        if not (self.timed and self.plain_ms):
            return None
        groups, (other_share, other_length) = self._by_length(self.timed), self.other_drafts
        known = np.array(list(groups))
        token_ms = [mean_token_ms(runs) for runs in groups.values()]
        costs = np.array(token_ms) * np.interp(known, self.lengths, self.tokens.value) / self.plain_ms

        longest = float(np.interp(known[-1], self.lengths, self.drafted))

        def load(exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            at_all = (
                self.drafting_share * power_curve(self.drafted, exponents, longest)
                + other_share * other_length**exponents
            )
            return np.array([np.interp(known, self.lengths, row) for row in at_all]), at_all

        first, growing = next(iter(groups.values()))[0], 0.0
        token_cost = (costs[0] - 1) / load(np.ones((1, 1)))[0][0, 0]
        usual_fixed, exponent = self.priors.cost(self.acceptance.fade, token_cost, first.concurrency or 1)
        drafting = (first.drafting_ms or 0) / self.plain_ms
        if first.tree:  # The same number of tokens is verified at every depth.
            usual_fixed, exponent = max((costs[0] - 1) / 2, usual_fixed), exponent._replace(centre=1)
        elif self.priors.drafts in ("model", "chain"):
            growing = drafting
        elif self.priors.drafts:
            usual_fixed += drafting
        return fit_cost(known, costs, self.lengths, load, usual_fixed, exponent, growing)

    def _time_errors(self, steps: np.ndarray) -> np.ndarray:
        """Return how much longer and shorter a step may take, in logarithms, as [causes, 2, lengths]."""
        if self.pricing:
            _, least, most = self._priced
            return np.log([[most / steps, steps / least]])
        if self.cost is None:
            return np.zeros((0, 2, len(self.lengths)))
        known = np.array([self.length_of(run) for run in self.timed])
        doublings = np.abs(np.log2(self.lengths[:, None] / known)).min(1)
        # The uncertainty grows with the root of the doublings from a run, and faster far past the longest.
        distance = np.maximum(np.sqrt(doublings), np.log2(self.lengths / known.max()))
        drafting_time_share = np.maximum(1 - (1 - self.drafting_share) / steps, self.drafting_share)
        kernels, band = self.priors.constants.kernel_step * distance * drafting_time_share, self.cost.plain_steps
        timing = np.full((2, len(steps)), _TIMING_NOISE)
        slower = np.maximum(kernels, np.log(self._past_a_knee(steps, known.max()) / steps))
        return np.array([np.log([band.high / steps, steps / band.low]), [slower, kernels], timing])

    def _past_a_knee(self, steps: np.ndarray, longest: float) -> np.ndarray:
        """Return the steps' times if each token past the longest run is dear, as none is on a server's GPU."""
        first = self.runs[0]
        if self.priors.cost_curve == "concave" or first.tree or (first.concurrency or 1) > 1:
            return steps
        verified = self.drafting_share * self.drafted
        further = verified - np.interp(longest, self.lengths, verified)
        dear = np.interp(longest, self.lengths, steps) + _DEAR_TOKEN * further
        return np.where(self.lengths > longest, np.maximum(dear, steps), steps)

    def _token_errors(self) -> np.ndarray:
        """Return how many fewer and more tokens a step may give, in logarithms, as [causes, 2, lengths]."""
        tokens, ones = self.tokens, np.ones((2, len(self.lengths)))
        counted = [run for run in self.runs if "count" not in run.assumed]
        drafted_text_share = self._per_token(lambda run: run.rounds + run.accepted)
        chance = drafted_text_share * np.log1p(1.5 / np.sqrt(sum(run.rounds for run in counted))) if counted else 0
        unseen = 0 if self.runs[0].tree is None else _UNRUN_TREE * ~self.measured
        return np.array([np.log([tokens.value / tokens.low, tokens.high / tokens.value]), chance * ones, unseen * ones])

    @cached_property
    def measured(self) -> np.ndarray:
        return (self.lengths[:, None] == [0 if self.rough else run.k for run in self.timed or self.runs]).any(1)

    @cached_property
    def _priced(self) -> np.ndarray:
        assert self.pricing
        return self.pricing(self)

    @cached_property
    def plain_steps(self) -> np.ndarray:
        """A mean step's time at each length, in plain steps."""
        if self.pricing:
            return self._priced[0]
        return self.cost.plain_steps.value if self.cost else np.full(len(self.lengths), np.nan)

    @cached_property
    def speedup(self) -> Band:
        """The speedup with its range. The causes of error are independent, so they add in quadrature.

        In a rough curve they all start from a length that may itself be wrong, so that error is added on top.
        """
        errors = np.concatenate([self._token_errors(), self._time_errors(self.plain_steps)])
        down, up = np.sqrt((errors**2).sum(0)) + (_ROUGH if self.rough else 0)
        value = self.tokens.value / self.plain_steps
        return Band(value, value * np.exp(-down), value * np.exp(up))

    def table(self) -> Table:
        columns = {"k": self.lengths, "tokens_per_round": self.tokens.value}
        columns["round_ms"] = self.plain_steps * (self.plain_ms or np.nan)
        if not self.has_times and not self.rough:  # A run's measured time needs no baseline.
            for length, runs in self._by_length([run for run in self.runs if run.token_ms]).items():
                at = self.lengths == length
                columns["round_ms"][at] = mean_token_ms(runs) * self.tokens.value[at]
        columns |= dict(zip(SPEEDUPS, self.speedup))
        columns |= {"measured": self.measured, "plain_steps": self.plain_steps}
        return {name: values.copy() for name, values in columns.items()}

    def after_running(self, k: int) -> "Curve":
        """Return this curve as it would be if a run at `k` came out as predicted."""
        at, like = k - 1, self.runs[0]
        rounds = like.steps * self.drafting_share[at]
        other_rounds = sum(other.rounds for other in like.stacked)
        run = replace(
            like,
            rounds=rounds,
            drafted=rounds * self.drafted[at],
            accepted=rounds * self.acceptance.accepted.value[at],
            undrafted_steps=max(like.steps - rounds - other_rounds, 0),
            position_rates=(),
            stated_k=k,
            token_ms=self.plain_ms and self.plain_ms / self.speedup.value[at],
        )
        return replace(self, runs=[*self.runs, run], rough=False)


def rows_of(table: Table) -> list[dict[str, Any]]:
    """Return the table's rows, with None where a figure is missing, as JSON has no NaN."""
    columns = ([None if value != value else value for value in values.tolist()] for values in table.values())
    return [dict(zip(table, row)) for row in zip(*columns)]


def frame_of(table: Table) -> "pd.DataFrame":
    import pandas as pd  # That takes longer than any advice does, so it waits until a program asks for a DataFrame.

    return pd.DataFrame(table)


def joined(tables: list[Table]) -> Table:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def mean_token_ms(runs: Sequence[Run]) -> float:
    weights = [run.steps * run.tokens_per_round for run in runs]
    return float(sum(weight * (run.token_ms or 0) for run, weight in zip(runs, weights)) / sum(weights))
