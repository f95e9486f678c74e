"""The one place that turns counts into milliseconds, for several profiles at once.

Time is linear in the counts of `simlab.simulation.counts`, so a profile reduces to a weight for each count. `weigh`
applies the weights to sums over many rounds, and `step_ms` to a single step. `hardware.passes` gives each part of a
round a range, so a profile has three sets of weights: its figures, its cheapest and its dearest.
"""

import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simlab.core.compiling import jitable, njit
from simlab.drafters.base import Drafter
from simlab.drafters.table import ENDLESS
from simlab.drafters.trees import drafter_under
from simlab.hardware.passes import Charges, Passes, passes_of
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import FIGURE, Conditions
from simlab.policies import Setting
from simlab.policies.traits import is_plain, traits
from simlab.simulation.counts import (
    N_ACCEPTED,
    N_BACKLOGS,
    N_CONTEXT,
    N_OPEN_PASS_CONTEXT,
    N_OPEN_PASSES,
    N_PASS_CONTEXT,
    N_PASSES,
    N_ROUNDS,
    N_SCALARS,
    Costs,
    Counts,
    Steps,
)

# This marks a function that allocates nothing, and so need not count references to its arrays.
lean = jitable(_nrt=False, forceinline=True)


def charges_for(drafter: Drafter, setting: Setting) -> Charges:
    drafter = drafter_under(drafter, setting)
    shape = drafter.traits.tree.shape if drafter.traits.tree else None
    signals, own = {*traits(setting).signals}, {*drafter.traits.own_signals}
    return Charges(
        drafter.cost, bool(signals - own), is_plain(setting), shape, drafter.method.name, bool(signals & own)
    )


class Times(NamedTuple):
    """The times of some rounds. Each field has the shape [rows, profiles]."""

    total_ms: np.ndarray
    drafter_ms: np.ndarray
    verify_ms: np.ndarray
    least_ms: np.ndarray  # These two bound total_ms, which is uncertain if some rounds' lengths are not known.
    most_ms: np.ndarray


@njit(cache=True, nogil=True, interprets=True)
def weigh(rows: np.ndarray, weights: np.ndarray, columns: int) -> np.ndarray:
    """Return rows[:, :columns] @ weights[:columns]. Unlike BLAS, add in one order on every machine, and skip zeros."""
    totals = np.zeros((len(rows), weights.shape[1]))
    for row in range(len(rows)):
        for column in range(columns):
            count = rows[row, column]
            if count and (column >= N_SCALARS or column <= N_PASS_CONTEXT):
                for index in range(weights.shape[1]):
                    totals[row, index] += count * weights[column, index]
    return totals


@lean
def weigh_columns(counts: np.ndarray, weights: np.ndarray, profile: int, columns: int, into_ms: np.ndarray) -> None:
    """Apply one profile's weights, in the same order as `weigh`, to counts that have a column for each setting."""
    for index in range(len(into_ms)):
        into_ms[index] = 0
    for column in range(columns):
        weight, row = weights[column, profile], counts[column]
        for index in range(len(into_ms) if weight else 0):
            into_ms[index] += row[index] * weight


@lean
def _priced(weights: np.ndarray, low: Any, share: Any, passes: Any, context: Any, backlogs: Any, accepted: Any) -> Any:
    """Price steps that verify `low + share` drafted tokens, with `low` whole. The counts may be numbers or arrays."""
    width_ms = weights[N_SCALARS + low] * (1 - share) + weights[N_SCALARS + low + 1] * share
    pass_ms = weights[N_PASSES] + context * weights[N_PASS_CONTEXT]
    round_ms = width_ms + weights[N_ROUNDS] + context * weights[N_CONTEXT] + passes * pass_ms
    return round_ms + backlogs * weights[N_BACKLOGS] + accepted * weights[N_ACCEPTED]


@lean
def step_ms(weights: np.ndarray, drafted: float, passes: int, context: float, backlogs: int, accepted: int) -> float:
    """Price one step, given as in `Steps`, for compiled code. `weights` is one profile's column of `Prices.total`."""
    return _priced(weights, int(drafted), drafted - int(drafted), passes, context, backlogs, accepted)


def _weights(passes: Passes, charges: Charges) -> np.ndarray:
    """Return the drafter's and the target's cost of one of each count, as [2, counts, 3 ends of the range]."""
    weights, profile = np.zeros((2, N_SCALARS + ENDLESS + 1, 3)), passes.profile
    drafter, verify = weights
    verify[N_SCALARS:] = passes.plain_ms[FIGURE] + passes.added_ms.T
    verify[N_CONTEXT], verify[N_ROUNDS] = passes.verify_context_ms, -passes.verify_context_ms * passes.context_tokens
    drafter[N_SCALARS:] = passes.drafting_ms.T
    if charges.drafter.passes and not charges.plain:
        drafter[N_PASSES] = passes.draft_ms - passes.draft_context_ms * passes.context_tokens
        drafter[N_PASSES] += profile.signal_ms * charges.reads_signals
        drafter[N_PASS_CONTEXT] = passes.draft_context_ms
        if charges.drafter.catches_up:
            behind = N_ACCEPTED if charges.drafter.reads_accepted else N_BACKLOGS
            drafter[behind] = np.minimum(profile.backlog_ms, passes.draft_ms)  # At worst, it takes one more pass.
    return weights


class Prices:
    """The cost of one of each count, in arrays of the shape [N_SCALARS + draft lengths, profiles]."""

    def __init__(self, profiles: list[Profile], charges: Charges, conditions: Conditions = Conditions()) -> None:  # noqa: B008
        self.profiles, self.charges, self.conditions = profiles, charges, conditions
        self.passes = [passes_of(profile, charges, conditions) for profile in profiles]
        self._ranged = np.stack([_weights(passes, charges) for passes in self.passes], axis=-1)
        self._use(self._ranged[:, :, FIGURE])

    def _use(self, weights: np.ndarray) -> None:
        self.drafter, self.verify = np.ascontiguousarray(weights)
        self.overhead_ms = np.array([0.0 if self.charges.plain else one.round_overhead_ms for one in self.profiles])
        self.total = self.drafter + self.verify
        self.total[N_ROUNDS] += self.overhead_ms

    @cached_property
    def with_ends(self) -> "Prices":
        """These prices as three times the profiles: at their figures, at their cheapest, and at their dearest."""
        tripled = copy.copy(self)
        tripled.profiles, tripled.passes = self.profiles * 3, self.passes * 3
        tripled._use(self._ranged.reshape(*self._ranged.shape[:2], -1))
        return tripled

    def costs(self, index: int = 0) -> Costs:
        """Return one profile's figures, for a policy that asks for them."""
        passes, weights = self.passes[index], self.total[:, index].copy()
        draft_ms = float(self.pass_ms([passes.context_tokens])[0, index])
        next_token_ms = 0.0 if self.charges.drafter.width else draft_ms
        round_ms = weights[N_SCALARS:] + self.overhead_ms[index]
        return Costs(draft_ms, float(passes.plain_ms[FIGURE]), round_ms, next_token_ms, weights)

    def pass_ms(self, contexts: Any) -> np.ndarray:
        """Return the time of one drafter pass at each context, as [contexts, profiles]."""
        return self.drafter[N_PASSES] + np.asarray(contexts)[:, None] * self.drafter[N_PASS_CONTEXT]

    def baseline_ms(self, tokens: np.ndarray, prompt_tokens: np.ndarray) -> np.ndarray:
        """Return the time of plain decoding, as [requests, profiles]."""
        contexts = tokens * prompt_tokens + tokens * (tokens - 1) // 2
        per_token_ms = self.verify[N_SCALARS] + self.verify[N_ROUNDS]
        return tokens[:, None] * per_token_ms + contexts[:, None] * self.verify[N_CONTEXT]

    def prefill_ms(self, prompt_tokens: np.ndarray, end: int = FIGURE) -> tuple[np.ndarray, np.ndarray]:
        """Return the target's prefill time and the drafter's, both as [requests, profiles], at one end of the range.

        In a batch, a request also waits for the prefill of each other one.
        """
        fixed_ms, target_ms, drafter_ms = np.array(
            [(one.prefill_ms[end], one.prefill_token_ms[end], one.draft_prefill_token_ms[end]) for one in self.passes]
        ).T
        tokens = self.conditions.batch_size * prompt_tokens[:, None]
        return fixed_ms + tokens * target_ms, tokens * drafter_ms

    def total_ms(self, counts: Counts) -> np.ndarray:
        return weigh(counts.rows, self.total, N_SCALARS + counts.lengths)

    def rough_total_ms(self, counts: Counts) -> np.ndarray:
        """Return `total_ms`, faster for many rows and profiles. The last digit may differ between machines."""
        columns = N_SCALARS + counts.lengths
        return counts.rows[:, :columns] @ self.total[:columns]

    def step_times(self, steps: Steps) -> Times:
        """Return the times of single steps, with a row for each."""
        drafted, *others = (np.asarray(values, float)[:, None] for values in np.broadcast_arrays(*steps))
        low = drafted[:, 0].astype(int)
        total_ms, drafter_ms, verify_ms = (
            _priced(weights, low, drafted - low[:, None], *others)
            for weights in (self.total, self.drafter, self.verify)
        )
        return Times(total_ms, drafter_ms, verify_ms, total_ms, total_ms)

    def times(self, counts: Counts) -> Times:
        rows, size = counts
        total_ms = least_ms = most_ms = self.total_ms(counts)
        if rows.shape[1] > N_SCALARS + size:
            # The verify curve may dip. So an open round costs at least the curve's minimum from its shortest length on,
            # and at most the curve's maximum up to its longest length.
            curve = self.total[N_SCALARS : N_SCALARS + size]
            floor, ceiling = np.minimum.accumulate(curve[::-1])[::-1], np.maximum.accumulate(curve)
            short, long = rows[:, N_SCALARS + size : N_SCALARS + 2 * size], rows[:, N_SCALARS + 2 * size :]
            open_passes_ms = rows[:, [N_OPEN_PASSES, N_OPEN_PASS_CONTEXT]] @ self.total[[N_PASSES, N_PASS_CONTEXT]]
            least_ms = total_ms - open_passes_ms - long @ curve + short @ floor
            most_ms = total_ms + long @ (ceiling - curve)
        drafter_ms, verify_ms = (weigh(rows, weights, N_SCALARS + size) for weights in (self.drafter, self.verify))
        return Times(total_ms, drafter_ms, verify_ms, least_ms, most_ms)
