"""What each part of a round costs, for one drafter under some conditions, as a figure and a range.

Verifying is the target's cost, whatever drafted. Drafting costs what the profile holds for the drafter's method.
"""

from typing import NamedTuple

import numpy as np

from simlab.core.errors import SimlabError
from simlab.drafters.methods import Cost
from simlab.hardware.profile import Profile, interpolate, same_model
from simlab.hardware.spreads import CATCHING_UP, SPREADS
from simlab.hardware.target_passes import FIGURE, HIGH, LOW, WIDTHS, Conditions, Step, TargetPasses, ranged
from simlab.traces.tree_shape import TreeShape

# These were chosen by judgement, and docs/accuracy.md lists them.
_UNNAMED_SHARE = 0.1  # A drafter's time that names no method may be off by this share.
_UNKNOWN_DRAFT_STEPS = 0.5  # A drafted token of unknown cost may take this many plain steps.
_UNTIMED_FACTOR = 2  # A part of the drafter's work that was not timed may take this many times its estimate.
CACHE_SHARES = 0.5, 0.1  # A draft model's cache, and a head's, is at most this share of the target's.
UNTIMED_PREFILL = "the pass over a prompt"


class Charges(NamedTuple):
    """The costs of a profile that a decoder pays."""

    drafter: Cost
    reads_signals: bool = False
    plain: bool = False
    tree: TreeShape | None = None
    method: str = ""
    reads_own_signals: bool = False


class Passes(NamedTuple):
    """The parts of a step. Ranged times have FIGURE, LOW and HIGH as their first axis.

    The ranges of a round's parts are relative to the figure of a plain step, as a speedup needs them.
    """

    profile: Profile  # This has the times of the drafter's method as its main ones.
    plain_ms: np.ndarray  # [3]
    added_ms: np.ndarray  # [3, widths]: what further tokens add to the target's pass.
    verify_context_ms: float  # Each token of context beyond `context_tokens` adds this.
    context_tokens: float
    prefill_ms: np.ndarray  # [3], as are the others.
    prefill_token_ms: np.ndarray
    draft_ms: np.ndarray
    draft_context_ms: np.ndarray
    drafting_ms: np.ndarray  # [3, widths]: the drafter's work in a round, apart from its passes.
    draft_prefill_token_ms: np.ndarray
    is_timed: np.ndarray  # [widths]
    untimed: list[str]  # These name the other parts whose times the profile lacks.


def _draft_ms_by_batch(profile: Profile) -> dict[int, float]:
    levels = {1: profile, **profile.batch}
    return {size: level.draft_ms for size, level in levels.items() if level.draft_ms is not None}


def _booked_ms(profile: Profile, charges: Charges) -> dict[int, np.ndarray]:
    """Return the part of `draft_ms` that may really be verifying, for a drafter that does not pay `draft_ms`.

    Where only whole rounds were timed, their split is a guess. If nothing says what drafted, all of it is charged.
    """
    # Format 1 has no key for this. Such profiles had curves for their batches, and none for one request.
    implied = not profile.method and profile.is_flat and any(level.verify_ms for level in profile.batch.values())
    if charges.plain or charges.drafter.passes or not (profile.whole_rounds or implied):
        return {}
    charged = profile.whole_rounds and not profile.method
    return {size: ranged(ms * charged, 0, ms) for size, ms in _draft_ms_by_batch(profile).items()}


class _DrafterPasses:
    """Prices the passes of a drafter that has a model."""

    def __init__(self, target: TargetPasses, step: Step, charges: Charges, untimed: list[str]) -> None:
        self.target, self.profile, self.size = target, target.profile, target.size
        self.step, self.charges, self.untimed = step, charges, untimed
        if self.profile.draft_ms is None:
            raise SimlabError(f"The profile '{self.profile.name}' has no draft_ms. Add it, or give --draft-ms.")
        self.lone_ms = self.profile.draft_ms
        self.batch_ms = self._at_batch_size()
        self.error = self._error()

    def _growth(self, requests: int, context: float | None = None) -> float:
        """Return the physical model's time for the drafter's pass, over that for one request as it was timed."""
        shape, tokens = self.profile.draft_shape, self.charges.drafter.width or 1
        assert shape
        return self.target.physical_ms(shape, requests, tokens, context) / self.target.physical_ms(shape, 1, tokens)

    def _at_batch_size(self) -> np.ndarray:
        profile, size, timed = self.profile, self.size, _draft_ms_by_batch(self.profile)
        figure, last = float(interpolate(timed, size)), max(timed)
        if size <= last:
            return ranged(figure)
        self.untimed.append("the drafter in such a batch")
        spread = self.target.spread
        if self.target.has_physics and profile.draft_shape:
            rise_ms = self.lone_ms * (self._growth(size) - self._growth(last))
            return timed[last] + ranged(rise_ms, spread.low * rise_ms, spread.high * rise_ms)
        if last == 1:
            figure += (size - 1) * profile.context_tokens * profile.draft_context_ms
        like_target = self.step.plain_ms[HIGH] / profile.batch.get(last, profile).target_ms
        most = max(like_target, profile.step_factor(size) / profile.step_factor(last))
        return ranged(figure, timed[last], timed[last] * min(most, size / last))

    def _error(self) -> np.ndarray:
        """Return the factors by which all the drafter's times may be off."""
        profile, spread, recorded = self.profile, self.target.spread, self.target.conditions.target
        noise = profile.spread.get("drafter", 0) / 2
        # One target's rounds on another's profile are a what-if, in which the drafter costs what the profile's does.
        is_foreign = bool(profile.method and self.charges.method) and profile.method != self.charges.method
        if is_foreign and same_model(recorded, profile.target):
            self.untimed.append(f"a drafter of the method {self.charges.method}")
            return ranged(1, 0, max(_UNKNOWN_DRAFT_STEPS * profile.target_ms / (self.lone_ms or np.inf), 4))
        if profile.basis == "estimated":
            most, shapes = spread.draft_high, (profile.draft_shape, profile.target_shape)
            if spread is SPREADS["any"] and shapes[0] and shapes[1] and self.lone_ms:
                # An engine that launches each kernel from Python takes as long for a small layer as for a large one.
                most = max(most, shapes[0].layers / shapes[1].layers * profile.target_ms / self.lone_ms)
            return ranged(1, spread.draft_low, most)
        if is_foreign or (not profile.method and profile.basis != "stated"):
            noise += _UNNAMED_SHARE
        return ranged(1, max(1 - noise, 0), 1 + noise)

    def pass_ms(self) -> np.ndarray:
        """Return the time of a mean pass."""
        profile, width, tree, size = self.profile, self.charges.drafter.width, self.charges.tree, self.size
        factor = ranged(profile.block_factor(width))
        if profile.width_factor and width > (widest := max(profile.width_factor)):
            self.untimed.append(f"a block of over {widest} tokens")
            factor = ranged(factor[FIGURE], profile.block_factor(widest), profile.block_factor(widest) * width / widest)
        pass_ms = self.batch_ms * factor
        if tree and tree.steps > 1:  # Every pass but the first runs `topk` rows.
            rows = profile.step_factor(size * tree.topk) - profile.step_factor(size)
            rows = ranged(max(rows, 0) if size > 1 else profile.step_factor(tree.topk) - 1)
            if size * tree.topk > max(profile.topk_factor, default=1) and tree.topk > 1:
                self.untimed.append("the drafter on the rows of a tree's step")
                unseen = min(self.target.spread.token_steps * size, 1) * (tree.topk - 1) / _UNTIMED_FACTOR
                rows = ranged(rows[FIGURE], 0, max(_UNTIMED_FACTOR * rows[FIGURE], unseen))
            pass_ms = pass_ms + (tree.steps - 1) / tree.steps * self.lone_ms * rows
        if self.charges.reads_own_signals and profile.own_signal_ms is None:
            self.untimed.append("your function of signals")  # It may cost as much as the drafter itself.
            pass_ms = pass_ms * ranged(1, 1, 2)
        elif self.charges.reads_own_signals:
            pass_ms = pass_ms + profile.own_signal_ms * ranged(1, 1, size)
        return pass_ms * self.error

    def catchup_ms(self) -> np.ndarray:
        """Return the time of the drafter's pass over each verified batch, by width."""
        profile, tokens = self.profile, self.size * WIDTHS
        if not self.charges.drafter.catches_up:
            return ranged(0 * WIDTHS)
        if profile.catchup_ms:
            figure, widest = profile.catchup(tokens), max(profile.catchup_ms)
            beyond, widest_ms = tokens > widest, float(profile.catchup(widest))
            catchup_ms = ranged(
                figure, *(np.where(beyond, end, figure) for end in (widest_ms, widest_ms * tokens / widest))
            )
        elif self.target.engine in CATCHING_UP and not (profile.whole_rounds and profile.engine in CATCHING_UP):
            self.untimed.append("the drafter's pass over each verified batch")
            # The drafter's curve is taken to rise as the target's does. Some heads need no such pass.
            rises = (self.step.plain_ms[FIGURE] + self.step.added_ms) / profile.target_ms
            least = 0 if self.charges.drafter.reads_accepted else 1
            most = np.maximum(_UNTIMED_FACTOR * rises[FIGURE], rises[HIGH])
            catchup_ms = self.lone_ms * ranged(rises[FIGURE], least, most)
        else:
            return ranged(0 * WIDTHS)
        return catchup_ms * self.error[:, None]

    def untimed_lengths_ms(self) -> np.ndarray:
        """Return how far a round may lie off the line through the whole rounds that were timed, by width."""
        timed = WIDTHS[self.step.is_timed]
        if not self.profile.whole_rounds or not len(timed):
            return ranged(0 * WIDTHS)
        distance = np.abs(WIDTHS[:, None] - timed).min(1)
        return ranged(0, -1, 1)[:, None] * distance * self.batch_ms[LOW] * self.error[LOW] / _UNTIMED_FACTOR

    def far_context_ms(self, target_ms: np.ndarray) -> np.ndarray:
        """Return what a far context adds to the drafter's pass, given the ranged time that it adds to the target's."""
        target, profile = self.target, self.profile
        added_ms = target.timed_context_ms(profile.draft_context_ms, self.batch_ms[FIGURE])
        added_ms *= target.context - target.timed_context
        if not added_ms and profile.draft_shape and profile.target_shape:
            modelled_ms = self.lone_ms * (self._growth(self.size, target.context) - self._growth(self.size))
            ends = modelled_ms * np.array([1 / _UNTIMED_FACTOR, _UNTIMED_FACTOR])
            return ranged(modelled_ms * target.carries, ends.min(), ends.max())
        ends = added_ms * np.array([1 / _UNTIMED_FACTOR, _UNTIMED_FACTOR])
        if not added_ms:
            ends = CACHE_SHARES[self.charges.drafter.reads_accepted] * target_ms
        return ranged(added_ms, min(ends), max(ends))

    def prefill_token_ms(self, target_ms: np.ndarray) -> np.ndarray:
        """Return the drafter's time for a prompt token, which follows the target's as that grows or is unknown."""
        profile = self.profile
        if not self.charges.drafter.catches_up:
            return ranged(0)
        if profile.draft_prefill_token_ms and profile.prefill_token_ms:
            return profile.draft_prefill_token_ms * target_ms / profile.prefill_token_ms
        if profile.draft_prefill_token_ms:
            return ranged(profile.draft_prefill_token_ms)
        modelled = not profile.has_prefill
        return target_ms * self.lone_ms / profile.target_ms * ranged(modelled, 0, 1.25)


def _own_drafter_ms(profile: Profile, cost: Cost) -> np.ndarray:
    """Return the ranged time that a drafter states for each token. An unknown one may cost what a model does."""
    if cost.token_ms is not None:
        return ranged(cost.token_ms)
    like_model_ms = (profile.draft_ms or 0) + float(profile.catchup(2))
    return ranged(0, 0, max(like_model_ms, _UNKNOWN_DRAFT_STEPS * profile.target_ms))


def _at_far_context(passes: Passes, target: TargetPasses, step: Step, drafter: _DrafterPasses | None) -> Passes:
    """Carry the passes on to a context that lies far from the timed one."""
    far_ms, attention_ms = target.far_context(step)
    plain_ms, added_ms, distance = step.plain_ms[FIGURE], step.added_ms, target.context - target.timed_context
    # The slower that a plain step turns out, the less the rest of a round counts beside it.
    dilution = (plain_ms + far_ms[FIGURE]) / (plain_ms + far_ms[[LOW, HIGH], None])
    # A further token may share the pass's read of the cache, or cost as large a part of it as it does of the weights.
    rereading_ms = np.maximum(_UNTIMED_FACTOR * attention_ms, far_ms[[LOW, HIGH], None] * added_ms[HIGH] / plain_ms)
    passes = passes._replace(
        plain_ms=step.plain_ms + far_ms - far_ms[FIGURE],
        added_ms=ranged(
            np.maximum(added_ms[FIGURE] + attention_ms * target.carries, np.minimum(added_ms[FIGURE], 0)),
            (np.maximum(added_ms[LOW] + np.minimum(attention_ms, 0), 0) * dilution).min(0),
            ((added_ms[HIGH] + rereading_ms.clip(0)) * dilution).max(0),
        ),
        verify_context_ms=far_ms[FIGURE] / distance,
        context_tokens=target.timed_context,
        untimed=[*passes.untimed, f"a context of {target.context:,.0f} tokens"],
    )
    diluted = ranged(1, dilution.min(), dilution.max())
    if drafter is None:
        return passes._replace(drafting_ms=passes.drafting_ms * diluted[:, None])
    draft_far_ms = np.maximum(drafter.far_context_ms(far_ms), -0.9 * passes.draft_ms[LOW])
    catchup_far_ms = draft_far_ms[:, None] * drafter.catchup_ms()[FIGURE].astype(bool)
    return passes._replace(
        draft_ms=passes.draft_ms * diluted,
        draft_context_ms=draft_far_ms * diluted / distance,
        drafting_ms=(passes.drafting_ms + catchup_far_ms) * diluted[:, None],
    )


def passes_of(profile: Profile, charges: Charges, conditions: Conditions) -> Passes:
    """Return what this drafter's rounds cost under the profile, or refuse if not even a range can be given."""
    profile, cost, untimed = profile.for_method(charges.method), charges.drafter, list[str]()
    booked_ms = _booked_ms(profile, charges)
    is_own = profile.method == charges.method or (not profile.method and cost.passes)
    target = TargetPasses(profile, conditions, booked_ms, profile.round_tokens if is_own else ())
    step, prefill_token_ms, nothing = target.step(), target.prefill_token_ms(), ranged(0)
    drafter = _DrafterPasses(target, step, charges, untimed) if cost.passes and not charges.plain else None
    draft_ms = drafter.pass_ms() if drafter else nothing
    drafting_ms = drafter.catchup_ms() + drafter.untimed_lengths_ms() if drafter else ranged(0 * WIDTHS)
    if not charges.plain:
        # What another drafter's rounds cost once may be the engine's overhead, so it stays in the range.
        pays_round = cost.passes or profile.method == charges.method
        round_ms = ranged(profile.draft_round_ms * pays_round, None, profile.draft_round_ms)
        drafting_ms = drafting_ms + round_ms[:, None] + _own_drafter_ms(profile, cost)[:, None] * (WIDTHS - 1)
        if cost.token_ms is None:
            untimed.append("your own drafter, which states no draft_ms")
    if booked_ms:
        untimed.append("verifying apart from drafting")
    if conditions.with_prefill and not profile.has_prefill:
        untimed.append(UNTIMED_PREFILL)
    passes = Passes(
        profile=profile,
        plain_ms=step.plain_ms,
        added_ms=step.added_ms,
        verify_context_ms=target.timed_context_ms(profile.verify_context_ms, step.plain_ms[FIGURE]),
        context_tokens=profile.context_tokens,
        prefill_ms=ranged(profile.prefill_ms) if profile.has_prefill else ranged(0, 0, profile.target_ms),
        prefill_token_ms=prefill_token_ms,
        draft_ms=draft_ms,
        draft_context_ms=ranged(target.timed_context_ms(profile.draft_context_ms, draft_ms[FIGURE]) if drafter else 0),
        drafting_ms=drafting_ms,
        draft_prefill_token_ms=drafter.prefill_token_ms(prefill_token_ms) if drafter else nothing,
        is_timed=step.is_timed,
        untimed=untimed,
    )
    return _at_far_context(passes, target, step, drafter) if target.is_far else passes
