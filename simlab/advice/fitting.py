"""Fits curves with ranges to a few runs: the acceptance by draft position, and the cost of a step.

Text has easy and hard stretches, and the model takes each stretch to end at a wrong token. Within a stretch, a draft's
first token is right with some chance p. The logit of p is normally distributed over the stretches, with a standard
deviation called the *spread*. Each later token is right with the chance p to the power *fade*, so a fade above 1 means
that the drafter gets worse as it goes.

The mean of the logit is fitted to the runs. The spread and the fade start from the values below, and they move given
several runs, or a log with an acceptance rate for each position of the draft.

- A draft model has a fade of 1 and a spread of 1, as it is right or wrong at a position whichever round gets there.
- MTP and EAGLE have a fade of 2.4, as they draft from their own guess at the target's state after the first token.
- DFlash and DSpark draft every position from the target's true states, so their fade is 1, with more doubt.
- N-grams have a spread of 2, as a copy is right for a long way or not at all.
- Under p-min the fade is 1, as the cut-off drops the tokens that would fade. An unnamed drafter's is 1.5.

Steps with no draft, and steps that another drafter of a stack served, are taken to keep their number as the length
changes.

A round costs one plain step, a fixed overhead, and a part that grows as k to the power *bend*. A bend of 1 is a
straight line, and below 1 each further token costs less than the last.

- A draft model and n-grams have a bend of 1, and an overhead of 3% of a step.
- A head on llama.cpp or MLX has a bend of 1.05, as kernels that were made for one token are stretched over several.
- A head on vLLM or SGLang has a bend of 0.6. Its first token pays for a set-up and a wider kernel, which others share.

Only llama.cpp's and vLLM's bends were fitted, and MLX and SGLang borrow them. With no engine named, a head is taken to
run on vLLM if it is EAGLE's, if requests ran together, or if a drafted token cost under an eighth of a step. Otherwise
it is taken to run on llama.cpp.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simlab.engines.profiling.from_runs import FIXED_SHARE

_CHEAP_TOKEN = 0.125  # A drafted token that costs less than this, in plain steps, suggests a concave cost curve.
_FIXED_SCALE = 0.05  # This is the scale of the fixed cost's prior, in plain steps, where drafted tokens are cheap.
_TIME_NOISE = 0.025  # Two timings of one setting differ by about this share.


class Band(NamedTuple):
    """A figure at each draft length, with the lowest and the highest value that the runs allow."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Prior(NamedTuple):
    """What a parameter is taken to be until runs show otherwise, and how far from that it may well lie."""

    centre: float
    scale: float
    scale_above: float = 0  # Above the centre, this scale holds if it is the wider.

    def _scales(self, offsets: np.ndarray) -> np.ndarray:
        return np.where(offsets > 0, max(self.scale, self.scale_above), self.scale)

    def candidates(self, reach: int, least: float, most: float, per_scale: int = 4) -> np.ndarray:
        """Return a grid of values up to `reach` scales from the centre, which is among them."""
        offsets = np.arange(-reach * per_scale, reach * per_scale + 1) / per_scale
        return np.array(sorted(set(np.clip(self.centre + self._scales(offsets) * offsets, least, most).tolist())))

    def penalty(self, values: np.ndarray) -> np.ndarray:
        """Return 1 at one scale from the centre. It grows slowly after that, so that clear evidence overrules it."""
        offsets = values - self.centre
        return 2 * np.log1p((offsets / self._scales(offsets)) ** 2 * (np.exp(0.5) - 1))


def plausible(misfit: np.ndarray) -> np.ndarray:
    """Return a mask of the candidates that fit nearly as well as the best."""
    return misfit <= misfit.min() + 1.001


def band_of(curves: np.ndarray, misfit: np.ndarray) -> Band:
    """Return the best of `curves`, which is [candidates, lengths], between the extremes of the plausible ones."""
    near = curves[plausible(misfit)]
    return Band(curves[misfit.argmin()], near.min(0), near.max(0))


def interpolate_rows(lengths: np.ndarray, known: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Interpolate each row of `values` from the rising `known` lengths to `lengths`. Beyond them, hold it constant."""
    return values @ np.array([np.interp(lengths, known, unit) for unit in np.eye(len(known))])


class Constants(NamedTuple):
    """The constants that are fitted to published sweeps, by benchmarks/advice.py."""

    fade: float = 2.4  # This is the fade of a head that drafts a token a pass. acceptance.py defines fade and spread.
    spread: float = 1.0  # A head's chance of being right varies this much between stretches of text.
    convex_exponent: float = 1.05  # A step's cost grows so where kernels for one token are stretched over several.
    concave_exponent: float = 0.6  # It grows so where a wider pass mostly fills the first drafted token's tiles.
    kernel_step: float = 0.12  # A round's time may lie this far off the curve, at twice or half a run's length.


@dataclass(frozen=True)
class Priors:
    """The priors for a method's way of drafting (`drafts`) and an engine's `cost_curve`. Each is None if unknown."""

    drafts: str | None = None
    cost_curve: str | None = None
    constants: Constants = Constants()

    @property
    def log_fade(self) -> Prior:
        of_head = math.log(self.constants.fade)
        if self.drafts is None:
            return Prior(of_head / 2, of_head / 2 + 0.2)
        return {"chain": Prior(of_head, 0.3), "block": Prior(0, 0.5)}.get(self.drafts, Prior(0, 0.2))

    @property
    def spread(self) -> Prior:
        """The spread's prior. It is high for a drafter that copies text, which is right for long or not at all."""
        centre = {"copy": 2, "model": 1, None: (1 + self.constants.spread) / 2}.get(self.drafts, self.constants.spread)
        return Prior(centre, 0.7)

    def cost(self, fade: float, token_cost: float, concurrency: int) -> tuple[float, Prior]:
        """Return the usual fixed part of a step's cost, and the prior of its exponent.

        `fade` is the fitted one, and `token_cost` what a drafted token has added to a step, in plain steps.
        """
        guess = "concave" if concurrency > 1 or token_cost < _CHEAP_TOKEN else "convex"
        is_convex = (self.cost_curve or guess) == "convex"
        exponent = self.constants.convex_exponent if is_convex else self.constants.concave_exponent
        # A draft model's own passes are most of what a round adds, and they are linear. So is a long copied draft's
        # verification. A drafter of unknown kind is as much like a head as its acceptance fades like one.
        like_head = float(self.drafts in ("chain", "block"))
        if self.drafts is None:
            like_head = min(max(math.log(fade) / math.log(self.constants.fade), 0), 1)
        centre = 1 + like_head * (exponent - 1)
        return (1 - like_head) * FIXED_SHARE, Prior(centre, 0.2, 1 - centre)  # A straight line is always plausible.


class CostFit(NamedTuple):
    """A step's cost at each length, with its likeliest and its largest plausible fixed part, all in plain steps."""

    plain_steps: Band
    fixed: float
    most_fixed: float


def power_curve(drafted: np.ndarray, exponents: np.ndarray, longest_run: float) -> np.ndarray:
    """Return `drafted ** exponents`. Past the longest run a concave curve goes straight on, as no token is free."""
    tangent = longest_run**exponents * (1 + exponents * (drafted / longest_run - 1))
    return np.where((exponents < 1) & (drafted > longest_run), tangent, drafted**exponents)


def fit_cost(
    known: np.ndarray,
    costs: np.ndarray,
    lengths: np.ndarray,
    load: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    usual_fixed: float,
    exponent: Prior,
    growing: float = 0,
) -> CostFit:
    """Fit a step's cost at each length, passing through the `costs` measured at the rising `known` lengths.

    Costs are in plain steps. A step costs 1, a fixed part that speculation adds whatever it drafts, and a part that
    grows as a power of the draft's length. `load` takes a column of exponents, and returns what an average step drafts,
    raised to each: at the known lengths, and at all. `growing` is a part of the cheapest cost that is known not to be
    fixed.
    """
    extra = costs - 1
    room = extra.min() - np.clip(growing, 0, max(extra.min(), 0))
    # Few drafted tokens cost as much as a plain step. The nearer they seem to, the more of that may really be fixed.
    token_cost = np.min(extra / load(np.ones((1, 1)))[0])
    fixed_prior = Prior(
        min(usual_fixed, room / 2 if room > 0 else room), max(_FIXED_SCALE, room * min(1.1 * token_cost, 1))
    )
    shares = np.linspace(0, 1, 41) ** 2
    choices = np.concatenate(
        [fixed_prior.candidates(1, min(room, 0), room), room * (shares if room > 0 else shares[-1:])]
    )
    tried = exponent.candidates(2, 0.2, 2)
    fixed, exponents = (values.reshape(-1, 1) for values in np.meshgrid(choices, tried))

    at_known, at_all = (np.repeat(values, len(choices), axis=0) for values in load(tried[:, None]))
    weights = at_known / costs**2
    slope = ((extra - fixed) * weights).sum(1, keepdims=True) / (at_known * weights).sum(1, keepdims=True)
    residuals = extra - fixed - slope * at_known
    misfit = (fixed_prior.penalty(fixed) + exponent.penalty(exponents))[:, 0] + (
        (residuals / costs / _TIME_NOISE) ** 2
    ).sum(1)
    near = plausible(misfit)
    corrections = interpolate_rows(lengths, np.append(0, known), np.insert(residuals[near], 0, 0, axis=1))
    curves = np.maximum(1 + fixed[near] + slope[near] * at_all[near] + corrections, min(costs.min(), 1))
    return CostFit(band_of(curves, misfit[near]), float(fixed[misfit.argmin(), 0]), float(fixed[near].max()))


_NODES = np.linspace(-3.5, 5.5, 13)  # These are in deviations. The easy side reaches further, as it holds more rounds.
_LEVELS = np.linspace(-12, 9, 36)  # These are the means of the logit that are tried.
_LONGEST_STRETCH = 4096
_RATE_NOISE = 0.008  # A position's rate has this much noise beyond what its count explains.
_RUN_NOISE = 0.03  # Two runs' tokens a round differ by about this share, as their outputs differ.


class Accepted(NamedTuple):
    """The pooled acceptance of the runs at one length."""

    length: float
    per_round: float
    rounds: float
    rates: Sequence[float] = ()


class AcceptanceFit(NamedTuple):
    accepted: Band  # These are the tokens accepted in a round.
    whole_share: np.ndarray  # In this share of the rounds, the whole draft is accepted.
    fade: float


def _stretches(level: np.ndarray, spread: np.ndarray, fade: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the first token's chance, a later one's, and the share of rounds, each with a last axis over stretches."""
    first = (1 - 1 / _LONGEST_STRETCH) / (1 + np.exp(-(level[..., None] + spread[..., None] * _NODES)))
    later = first ** fade[..., None]
    rounds = np.exp(-(_NODES**2) / 2) / (1 - first**2 * later ** (k[..., None] - 1))
    return first, later, rounds / rounds.sum(-1, keepdims=True)


def _accepted(level: np.ndarray, spread: np.ndarray, fade: np.ndarray, k: np.ndarray) -> np.ndarray:
    first, later, share = _stretches(level, spread, fade, k)
    return (share * first * (1 - later ** k[..., None]) / (1 - later)).sum(-1)


def _rates(model: Sequence[np.ndarray], k: np.ndarray, positions: np.ndarray) -> np.ndarray:
    first, later, share = _stretches(model[0], model[1], model[2], k)
    return (share * first * later ** positions[:, None]).sum(-1)


@functools.lru_cache(256)  # The cases of a table mostly have the same lengths.
def _candidates(log_fade: Prior, spread: Prior, length: float) -> tuple[np.ndarray, ...]:
    """Return columns of spreads and of fades, their penalties, and the tokens that each accepts at every level."""
    grid = np.meshgrid(spread.candidates(2, 0, 4, 2), log_fade.candidates(3, -1.5, 2))
    spreads, log_fades = (values.reshape(-1, 1) for values in grid)
    penalties, fades = (spread.penalty(spreads) + log_fade.penalty(log_fades))[:, 0], np.exp(log_fades)
    return spreads, fades, penalties, _accepted(_LEVELS, spreads, fades, np.array([length]))


def fit_acceptance(runs: Sequence[Accepted], lengths: np.ndarray, log_fade: Prior, spread: Prior) -> AcceptanceFit:
    """Fit the tokens accepted at each length, passing through `runs`, whose lengths rise."""
    known, middle = np.array([run.length for run in runs]), len(runs) // 2
    seen, rounds = np.array([(run.per_round, run.rounds) for run in runs]).T

    # Each candidate takes the level at which it accepts as much as the middle run did.
    spreads, fades, penalties, reached = _candidates(log_fade, spread, float(known[middle]))
    shares = np.clip((seen[middle] - reached[:, :-1]) / np.maximum(np.diff(reached), 1e-300), 0, 1)
    model = _LEVELS[0] + (shares @ np.diff(_LEVELS))[:, None], spreads, fades
    at_known = _accepted(*model, known)

    misfit = penalties + (np.log((1 + at_known) / (1 + seen)) ** 2 / (_RUN_NOISE**2 + 1 / rounds)).sum(1)
    for run, total in zip(runs, at_known.T):
        if len(rates := np.array(run.rates)) > 1:
            fitted = _rates(model, np.array([run.length]), np.arange(len(rates))) * (run.per_round / total)[:, None]
            misfit += ((fitted - rates) ** 2 / (_RATE_NOISE**2 + rates * (1 - rates) / run.rounds)).sum(1)

    near, best = plausible(misfit), [values[misfit.argmin()] for values in model]
    curves = _accepted(model[0][near], spreads[near], fades[near], lengths)
    curves = np.minimum(curves * interpolate_rows(lengths, known, seen / at_known[near]), lengths)
    return AcceptanceFit(band_of(curves, misfit[near]), _rates(best, lengths, lengths - 1), float(best[2][0]))
