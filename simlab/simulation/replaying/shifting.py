"""Replay of a recording at another acceptance, by making some of its wrong tokens right, or its right ones wrong.

Acceptance is accepted over drafted at k=1. It does not say where a better drafter would gain: in the easy stretches,
which makes long drafts pay, or in the hard ones. So there are several draws, from the one to the other, each with the
acceptance that was asked for. Their mean is the figure, and their spread gives the range.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simlab.core.compiling import njit
from simlab.core.errors import Unanswerable
from simlab.drafters.base import Drafter
from simlab.drafters.recorded import RecordedDraftModel
from simlab.drafters.table import KNOWN, MATCHED, DraftTable
from simlab.policies import Setting
from simlab.policies.traits import traits
from simlab.simulation.counts import DRAFTED
from simlab.simulation.options import Options
from simlab.simulation.replaying.replayer import Replayer
from simlab.traces import RowGroup, Trace

# In each draw, a token's chance to be right has this correlation with how often its neighbours are.
_LEANINGS = np.linspace(-0.7, 0.7, 8)
_NEIGHBOURS = np.array([1.0, 2, 4, 8, 0, 8, 4, 2, 1])
# A head's draft may go on after a token that was made right as a fresh one would, or less well. Each draw takes one of
# these chances that it goes on at all. They were chosen by judgement.
_CARRIES = np.linspace(0.65, 1, len(_LEANINGS))
# These cover the errors between real drafters of SmolLM2-1.7B whose acceptances run from 0.37 to 0.86.
_LENGTH_ERROR, _SIGNAL_ERROR = 0.07, 0.35
_SHARES = np.linspace(-1, 1, 21)
_FIT_ROW_GROUPS = 16


class Shift(NamedTuple):
    shares: list[float]  # Each draw makes this share of the wrong tokens right, or if negative of the right ones wrong.

    def error(self, setting: Setting, log: np.ndarray) -> float:
        """Return the share by which the time of these rounds may be off, beyond what the draws show.

        Another drafter also errs at other places, which tells in long drafts, and it is sure of itself in another way.
        """
        changed, length = abs(float(np.mean(self.shares))), max(log[:, DRAFTED].mean(), 1)
        return _LENGTH_ERROR * changed**0.5 * (1 - 1 / length) + _SIGNAL_ERROR * changed * bool(traits(setting).signals)


def shift_refusal(drafter: Drafter, setting: Setting, under_load: bool) -> str | None:
    """Say why the setting cannot be replayed at another acceptance, or return None if it can."""
    needs = traits(setting)
    if under_load:
        return "another acceptance is not replayed under load. Give `simlab sweep` a --batch-size."
    if drafter.traits.is_log or not (drafter.has_table and drafter.cost.passes):
        return "--acceptance changes one model that was recorded from every position. `simlab estimate` needs none."
    if drafter.traits.tree or needs.reads_tokens or needs.reuses:
        return "--acceptance does not say which tokens the drafter would propose."
    if needs.signals and not isinstance(drafter, RecordedDraftModel):
        return "under --acceptance only a draft model has signals. Use a policy that reads none, such as static."
    return None


class _Positions:
    """The positions of one row group, in the order in which one draw would make them right."""

    def __init__(self, table: DraftTable, seed: list[int], draw: int) -> None:
        self.random, sizes = np.random.default_rng([*seed, draw]), np.diff(table.offsets)
        starts = np.arange(len(table.entries)) - np.repeat(table.offsets[:-1], sizes)
        self.right, self._is_first = table.entries[:, MATCHED] > 0, starts == 0
        self.offers = (table.entries[:, KNOWN] > 0) & (starts >= table.first_start) & (starts < table.budget - 1)
        ease = np.convolve(self.right - self.right.mean(), _NEIGHBOURS)[len(_NEIGHBOURS) // 2 :][: len(starts)]
        noise, leaning = self.random.standard_normal(len(starts)), _LEANINGS[draw]
        self._merit = leaning * ease / (ease.std() or 1) + np.sqrt(1 - leaning**2) * noise
        self._sorted = {side: np.sort(self._merit[self.offers & (self.right == side)]) for side in (False, True)}

    def turned(self, share: float) -> np.ndarray:
        """Return where any token becomes right, or for a negative share wrong."""
        merits = self._sorted[share < 0]
        if not (count := round(abs(share) * len(merits))):
            return np.zeros(len(self.right), bool)
        return self._merit <= merits[count - 1] if share < 0 else self._merit >= merits[-count]

    def at_length_one(self, share: float) -> tuple[int, int]:
        """Return the tokens that k=1 accepts and drafts. A round skips the position after an accepted token."""
        right, places = np.where(self.turned(share), share > 0, self.right) & self.offers, np.arange(len(self.right))
        begins = np.maximum.accumulate(places * (self._is_first | ~np.roll(right, 1)))
        is_start = (places - begins) % 2 == 0
        return (is_start & right).sum(), (is_start & self.offers).sum()


def fit_shift(trace: Trace, columns: list[str], replayer: Callable[[RowGroup], Replayer], options: Options) -> Shift:
    """Return the shares that give the trace the options' acceptance."""
    totals, acceptance = np.zeros((len(_LEANINGS), len(_SHARES), 2)), options.acceptance or 0
    for index in np.unique(np.linspace(0, trace.row_group_count - 1, _FIT_ROW_GROUPS).astype(int)).tolist():
        table = replayer(trace.row_group(index, columns)).table
        for draw in range(len(_LEANINGS)):
            totals[draw] += list(map(_Positions(table, [options.seed, index], draw).at_length_one, _SHARES))
    rates = np.maximum.accumulate(totals[..., 0] / np.maximum(totals[..., 1], 1), axis=1)
    if not 0 < rates[0, len(_SHARES) // 2] < 1:
        raise Unanswerable(f"{trace.source} needs both right and wrong drafts to be replayed at another acceptance.")
    return Shift([float(np.interp(acceptance, of_draw, _SHARES)) for of_draw in rates])


@njit(cache=True, nogil=True, interprets=True)
def _rematch(entries: np.ndarray, offsets: np.ndarray, turned: np.ndarray, carries: np.ndarray, raises: bool) -> None:
    """Change how much of each draft is right, for a drafter whose draft depends on where it began."""
    for request in range(len(offsets) - 1):
        end = wrong_at = offsets[request + 1]
        for at in range(end - 1, offsets[request] - 1, -1):
            stop = at + entries[at, MATCHED]
            if not raises:
                wrong_at = at if turned[at] else wrong_at
                stop = min(stop, wrong_at)
            elif stop < end and turned[stop]:
                stop += 1 + (entries[stop + 1, MATCHED] if stop + 1 < end and carries[stop] else 0)
            entries[at, MATCHED] = min(stop - at, entries[at, KNOWN])


def shifted_replayers(recorded: Replayer, shift: Shift, seed: list[int], names: tuple[str, ...]) -> list[Replayer]:
    """Return a replayer for each draw, for a policy that reads the signals with these names.

    A draft model's changed token takes its signals and its branch from a random one that has its new outcome.
    """
    replayers, table, drafter = [], recorded.table, recorded.drafter
    for draw, share in enumerate(shift.shares):
        positions, signals = _Positions(table, seed, draw), {}
        turned, like = positions.turned(share), np.arange(len(table.entries))
        if isinstance(drafter, RecordedDraftModel):
            donors = np.flatnonzero(positions.offers & (positions.right == (share > 0)))
            changed = np.flatnonzero(turned & (positions.right != (share > 0)) & (len(donors) > 0))
            like[changed] = positions.random.choice(donors, len(changed))
            shifted = recorded.round_rule.applied_to(drafter.table(recorded.row_group, like))
            for name, (values, width) in zip(names, map(recorded.signal, names)):
                by_token = values.reshape(-1, width or 1)
                signals[name] = np.concatenate([by_token[like], by_token[len(like) :]]).ravel(), width
        else:
            shifted = table._replace(entries=table.entries.copy())
            carries = positions.random.random(len(like)) < _CARRIES[draw]
            _rematch(shifted.entries, table.offsets, turned, carries, share > 0)
        replayers.append(Replayer(recorded.row_group, drafter, recorded.options, recorded.compiled, shifted, signals))
    return replayers
