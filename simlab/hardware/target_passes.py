"""What the target's passes cost, at any width, batch size and context, as a figure and a range.

A time holds where it was taken. Elsewhere the physical model carries the nearest timed point on, if the profile knows
its model and its device. If it does not, the figure is the documented formula's. The range then allows for what
published runs have shown. Every ranged time is an array whose first axis is FIGURE, LOW, HIGH.
"""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.hardware.catalogue import Device
from simlab.hardware.profile import Profile, interpolate
from simlab.hardware.roofline import LOCAL_TOKEN_SHARE, LOCAL_TOKENS, PREFILL_TOKENS, pass_ms, peak_ms
from simlab.hardware.shapes import Shape
from simlab.hardware.spreads import spread_of

FIGURE, LOW, HIGH = range(3)
WIDTHS = np.arange(1.0, MAX_DRAFT_TOKENS + 3)  # These are the tokens that a request may have in a pass.
_GAP = 4.5  # Two timed points vouch for those between them if the larger is at most this many times the smaller.
_SHORT_CONTEXT = 1024  # All contexts up to this length count as alike.
_USUAL_CONTEXT = 256  # A profile that names no context is taken to have been timed at this one.
_DOUBLING_CONTEXT = 8192  # A step of an unknown model may take twice as long after this many tokens as after none.
_STEEPER = 2  # An untimed part of a curve may rise this many times as fast as its timed part.
_OTHER_ENGINE_STEPS = 0.1  # Another engine than the timed one may add this many steps for each further token.
_BATCH_JUMP_STEPS = 0.25  # In a batch that nobody timed, a change of kernel may add this many steps.
_ROUND_STEPS = 0.05  # A round may take this many steps more or less than a plain server's pass over its tokens.
CONTEXT_ERROR = 2  # What a far context adds may be off by this factor either way.


class Conditions(NamedTuple):
    """What a question says of the passes that it needs priced."""

    batch_size: int = 1
    context: float = 0.0  # This many tokens come before a typical round, and 0 stands for the profile's own.
    engine: str | None = None
    target: str | None = None  # This names the target whose rounds are priced.
    with_prefill: bool = False
    context_given: bool = False  # The user chose the context, and it is not merely the trace's.
    serves: bool = False  # The passes are those of a busy server.


def ranged(figure: Any, low: Any = None, high: Any = None) -> np.ndarray:
    """Return a figure with its range, which is widened to hold the figure."""
    low, high = (figure if end is None else end for end in (low, high))
    return np.array(np.broadcast_arrays(figure, np.minimum(low, figure), np.maximum(high, figure)), float)


class Step(NamedTuple):
    """The target's pass at one batch size."""

    plain_ms: np.ndarray  # [3]: each request has one token.
    added_ms: np.ndarray  # [3, widths]: what the further tokens add to that.
    is_timed: np.ndarray  # [widths]


def _step_of(curve: np.ndarray, is_timed: np.ndarray) -> Step:
    """Split a ranged verify curve. Where a wide pass is dearer than its figure, a plain one is taken to be half so."""
    plain_ms = curve[:, 0]
    added_ms = curve - (plain_ms[:, None] + plain_ms[FIGURE]) / 2
    return Step(plain_ms, ranged(*added_ms) * (WIDTHS > 1), is_timed)


class TargetPasses:
    """Prices the target of one profile under some conditions.

    `booked_ms` is a ranged time for each drafted token, by batch size, that verifying may cost beyond the profile's
    curve, because only whole rounds were timed. `round_tokens` are the widths at which the drafter's whole rounds were.
    """

    def __init__(
        self,
        profile: Profile,
        conditions: Conditions,
        booked_ms: dict[int, np.ndarray],
        round_tokens: Sequence[int] = (),
    ) -> None:
        self.profile, self.conditions, self._booked_ms = profile, conditions, booked_ms
        self._round_tokens = np.array([1, *round_tokens])
        self.engine = conditions.engine or profile.engine
        self.spread, self.size = spread_of(self.engine), conditions.batch_size
        self.timed_context = profile.context_tokens
        if not profile.verify_context_ms:
            self.timed_context = profile.context_tokens or profile.prefill_tokens or _USUAL_CONTEXT
        self.follows_context = conditions.context_given or not profile.fixed_context
        self.context = (self.follows_context and conditions.context) or self.timed_context
        near, far = sorted((self.context, self.timed_context))
        self.is_far = far > max(_GAP * near, _SHORT_CONTEXT)
        self.has_physics = profile.has_physics
        # A flat profile alone is the usual formula, which a study may state. Only its range knows better.
        asks_more = conditions.engine or self.size > 1 or conditions.context_given or conditions.serves
        self.as_stated = not (profile.verify_ms.keys() - {1} or profile.batch or asks_more)
        self.carries = self.has_physics and not self.as_stated  # The physical model gives figures, and not only ranges.
        self._device = Device(profile.bandwidth_gbs, profile.tflops)
        if profile.target_shape and not self.has_physics:  # The timed step then says how fast the cache is read.
            one_token = profile.target_shape.weight_bytes(profile.target_shape.active_share)
            self._device = Device(one_token / profile.target_ms / 1e6, np.inf)
        self._scale = 1.0
        if profile.target_shape:
            self._scale = profile.target_ms / self.physical_ms(profile.target_shape, 1, 1)

    def physical_ms(self, shape: Shape, requests: int, tokens: Any, context: float | None = None) -> Any:
        """Return the physical model's time for a pass of any model on the profile's device."""
        context = self.timed_context if context is None else context
        return pass_ms(shape, self._device, tokens, context, self.profile.tensor_parallel, requests, self.spread.local)

    def _modelled_ms(self, requests: int, tokens: Any, context: float | None = None) -> Any:
        """Return the physical model's time for the target, scaled to agree with the timed step."""
        assert self.profile.target_shape
        return self._scale * self.physical_ms(self.profile.target_shape, requests, tokens, context)

    def _rise(self, modelled_ms: Any, where: Any = True) -> np.ndarray:
        """Return a rise in time that the physical model predicts, with its range."""
        spread, jump_ms = self.spread, self.spread.jump_steps * self.profile.target_ms
        return ranged(modelled_ms, spread.low * modelled_ms, spread.high * modelled_ms + jump_ms * where)

    def _curve(self, size: int, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ranged times of the verify curve that was timed at this batch size, and which are timed."""
        profile, spread = self.profile, self.spread
        timings = profile.batch.get(size, profile)
        points = timings.verify_ms | {1: timings.target_ms}
        widths, times = np.array(sorted(points.items()), float).T
        below = np.searchsorted(widths, tokens, "right") - 1
        above, beyond = np.minimum(below + 1, len(widths) - 1), below == len(widths) - 1
        further, base_ms, figure = tokens - widths[below], times[below], interpolate(points, tokens)
        is_timed = (further == 0) | (~beyond & (widths[above] <= _GAP * widths[below]))
        if self.has_physics:
            at_points = self._modelled_ms(size, widths)
            rise_ms = self._modelled_ms(size, tokens) - at_points[below]
            share = rise_ms / np.maximum(at_points[above] - at_points[below], 1e-12)
            carried = np.where(beyond, base_ms + rise_ms, base_ms + share * (times[above] - base_ms))
            figure = np.where(is_timed, figure, carried) if self.carries else figure
            _, low, high = base_ms + self._rise(rise_ms)
        else:
            token_steps = np.where(below > 0, spread.later_token_steps, spread.token_steps)
            if len(widths) == 1 and profile.verify_token_ms:  # A stated cost takes the place of the unknown one.
                is_timed = np.ones(len(tokens), bool)
            low, high = base_ms, base_ms + size * further * token_steps * profile.target_ms
            if len(widths) == 1 and spread.local and not self.as_stated:
                figure = figure + LOCAL_TOKEN_SHARE * profile.target_ms * (np.minimum(tokens, LOCAL_TOKENS) - 1)
        last_slopes = np.append(0, np.diff(times) / np.diff(widths))
        slopes = np.maximum(last_slopes, (times - times[0]) / np.maximum(widths - 1, 1))[below]
        high = np.maximum(high, base_ms + _STEEPER * slopes * further)
        high = np.where(beyond, high, np.minimum(high, times[above]))
        return ranged(figure, *(np.where(is_timed, figure, end) for end in (low, high))), is_timed

    def _one_pass(self, size: int) -> Step:
        """Price a batch as one request's pass over all its tokens, and as much more as its separate caches cost."""
        profile, tokens = self.profile, size * WIDTHS
        curve, is_timed = self._curve(1, tokens)
        curve = curve + profile.verify_token_ms * (tokens - 1)
        caches_ms = (size - 1) * profile.context_tokens * profile.verify_context_ms
        if self.has_physics and size > 1:  # Separate requests also touch more experts than one does.
            context = 0 if profile.verify_context_ms else None
            apart_ms = self._modelled_ms(size, WIDTHS, context) - self._modelled_ms(1, tokens, context)
            curve = curve + apart_ms
        return _step_of(curve + caches_ms, is_timed)

    def _estimated(self, added_ms: np.ndarray) -> np.ndarray:
        """Widen the range of a curve that was only estimated.

        Where a whole round was timed, the drafter's times make up for the curve's error. So the doubt grows with the
        distance from such a width.
        """
        factor, timed = 1 + self.profile.spread.get("curve", _STEEPER - 1), self._round_tokens[:, None]
        is_guess = factor > _STEEPER  # Not even the plain step was timed, so nothing makes up for its error.
        doubt = np.minimum(np.abs(WIDTHS - timed) / np.maximum(timed - 1, 1), 1)[: 1 if is_guess else None].min(0)
        round_ms = ranged(0, -1, 1)[:, None] * _ROUND_STEPS * self.profile.target_ms * ("curve" in self.profile.spread)
        added_ms = added_ms + doubt * (added_ms * (ranged(1, 1 / factor, factor)[:, None] - 1) + round_ms)
        untimed_ms = self.size * (WIDTHS - 1) * self.spread.token_steps * self.profile.target_ms
        return ranged(added_ms[FIGURE], added_ms[LOW], np.maximum(added_ms[HIGH], untimed_ms * is_guess))

    def _level(self, size: int) -> Step:
        """Return the step at a batch size that the profile has timed."""
        profile, timings = self.profile, self.profile.batch.get(size, self.profile)
        if size > 1 and timings.verify_ms:
            curve, is_timed = self._curve(size, WIDTHS)
            added_ms = curve - timings.target_ms + profile.verify_token_ms * size * (WIDTHS - 1)
        else:
            _, added_ms, is_timed = self._one_pass(size)
        if timings.verify_estimated:
            added_ms, is_timed = self._estimated(added_ms), is_timed & (self._round_tokens.max() >= WIDTHS)
        if size in self._booked_ms:
            booked_ms = self._booked_ms[size][:, None] * (WIDTHS - 1)
            if self.has_physics:  # The physical model bounds how much of a whole round can be verifying.
                most_ms = self._rise(self._modelled_ms(size, WIDTHS) - self._modelled_ms(size, 1), WIDTHS > 1)[HIGH]
                booked_ms[HIGH] = np.clip(most_ms - added_ms[HIGH], booked_ms[FIGURE], booked_ms[HIGH])
            added_ms = added_ms + booked_ms
        return Step(ranged(timings.target_ms), added_ms, is_timed)

    def _between(self, below: int, above: int) -> Step:
        """Interpolate between two timed batch sizes. A wide gap may rise sooner or later than the line does."""
        first, second, share = self._level(below), self._level(above), (self.size - below) / (above - below)
        is_near = above <= _GAP * below

        def blend(low_ms: np.ndarray, high_ms: np.ndarray) -> np.ndarray:
            shares = [share] if is_near else [share, share**2, share**0.5]
            blends = np.array([low_ms + part * (high_ms - low_ms) for part in shares])
            return ranged(blends[0, FIGURE], blends[:, LOW].min(0), blends[:, HIGH].max(0))

        is_timed = first.is_timed & second.is_timed & is_near
        return Step(blend(first.plain_ms, second.plain_ms), blend(first.added_ms, second.added_ms), is_timed)

    def _beyond(self, before: int, last: int) -> Step:
        """Carry the largest timed batch on. No batch costs more than its requests would in several such batches."""
        timed, ratio = self._level(last), self.size / last
        total_ms = timed.plain_ms[FIGURE] + timed.added_ms
        if self.has_physics:
            rise_ms = self._rise(self._modelled_ms(self.size, WIDTHS) - self._modelled_ms(last, WIDTHS))
            carried = total_ms + rise_ms
        else:
            earlier = self._level(before)
            slopes = (total_ms[FIGURE] - earlier.plain_ms[FIGURE] - earlier.added_ms[FIGURE]) / (last - before)
            carried = ranged(total_ms[FIGURE] + slopes.clip(0) * (self.size - last), total_ms[LOW], np.inf)
        carried = ranged(carried[FIGURE], carried[LOW], np.minimum(carried[HIGH], ratio * total_ms[HIGH]))
        return _step_of(carried, np.zeros(len(WIDTHS), bool))

    def _at_batch_size(self) -> Step:
        profile, size, sizes = self.profile, self.size, [1, *sorted(self.profile.batch)]
        if size in sizes:
            return self._level(size)
        if not profile.batch:
            if not profile.prices_batches:
                raise SimlabError(
                    f"'{profile.name}' has timed no batch and no pass over several tokens, so nothing says what "
                    f"{size} requests cost together. Measure that with `simlab profile --target MODEL --batch-sizes "
                    f"{size}`, or give `simlab profile --from-bench` a server's runs at that concurrency."
                )
            plain_ms, added_ms, _ = self._one_pass(size)
            added_ms = self._estimated(added_ms) if profile.verify_estimated else added_ms
            added_ms = added_ms + self._booked_ms.get(1, np.zeros(3))[:, None] * (WIDTHS - 1) * [[1], [1], [size]]
            return Step(plain_ms, added_ms, np.zeros(len(WIDTHS), bool))
        above = bisect.bisect_left(sizes, size)
        return self._between(*sizes[above - 1 : above + 1]) if above < len(sizes) else self._beyond(*sizes[-2:])

    def step(self) -> Step:
        """Return the step at the batch size, and at the context at which the profile was timed."""
        profile, spread = self.profile, self.spread
        plain_ms, (figure, low, high), is_timed = self._at_batch_size()
        further = WIDTHS > 1
        if profile.basis == "estimated":
            if self.has_physics and spread.local and not spread_of(profile.engine).local:
                figure = figure + self._local_ms()
            figure, low, high = self._rise(figure.clip(0), further) + self._beyond_passes_ms(plain_ms[FIGURE])
            plain_ms, is_timed = plain_ms[FIGURE] * ranged(1, 1 / 1.3, 1.6), ~further
        if self.size < profile.smallest_batch:
            plain_ms, low, is_timed = plain_ms * ranged(1, 1 / 2, 1), 0 * low, is_timed & False
        if profile.engine not in ("", self.engine):
            timed_tokens = np.cumsum(is_timed & further)  # The untimed ones have this engine's range already.
            low, high = low / 2, high + _OTHER_ENGINE_STEPS * profile.target_ms * timed_tokens
        noise_ms = profile.spread.get("target", 0) / 2 * (plain_ms[FIGURE] + figure) * further
        # Over a draft, a token costs no more than its own plain step would, unless the timed part is steeper still.
        high = np.minimum(high, np.maximum(plain_ms[FIGURE] * (WIDTHS - 1), _STEEPER * figure))
        added_ms = ranged(figure, np.maximum(low - noise_ms, 0), high + noise_ms)
        if self.has_physics and profile.target_shape:
            # A step that is stated to be far faster than the device allows is taken to be another device's.
            least_ms = peak_ms(profile.target_shape, self._device, self.size * WIDTHS, profile.tensor_parallel)
            floor_ms = np.where(is_timed | ~further, -np.inf, least_ms * min(2 * self._scale, 1) - plain_ms[FIGURE])
            floored = np.maximum(added_ms, floor_ms)
            added_ms = ranged(added_ms[FIGURE], floored[LOW], floored[HIGH]) if self.as_stated else floored
        return Step(plain_ms, added_ms, is_timed)

    def _beyond_passes_ms(self, plain_ms: float) -> np.ndarray:
        """Return the ranged time that published rounds have taken beyond what the physical model gives their passes."""
        spread, shape, further = self.spread, self.profile.target_shape, WIDTHS > 1
        steps = spread.round_steps * further + spread.state_steps * (WIDTHS - 1) * bool(shape and shape.state_values)
        return plain_ms * ranged(steps, 0, steps + _BATCH_JUMP_STEPS * further * (self.size > 1))

    def _local_ms(self) -> np.ndarray:
        """Return what a local engine adds for the further tokens, which an estimate for no engine has left out."""
        shape, tokens = self.profile.target_shape, self.size * WIDTHS
        assert shape
        arguments = (shape, self._device, tokens, self.timed_context, self.profile.tensor_parallel)
        local_ms = self._scale * (pass_ms(*arguments, local=True) - pass_ms(*arguments))
        return local_ms - local_ms[0]

    def timed_context_ms(self, token_ms: float, pass_ms: float) -> float:
        """Return what a token of context adds to a batch's pass, given what it was timed to add to one request's."""
        limit_ms = 0.99 * pass_ms / self.profile.context_tokens if self.profile.context_tokens >= 1 else np.inf
        return min(self.size * token_ms, limit_ms if self.size > 1 else np.inf) * self.follows_context

    def far_context(self, step: Step) -> tuple[np.ndarray, np.ndarray]:
        """Return what a far context adds to a plain step, as a ranged time, and what it adds to the further tokens."""
        profile, plain_ms, attention_ms = self.profile, step.plain_ms[FIGURE], 0 * WIDTHS
        added_ms = self.timed_context_ms(profile.verify_context_ms, plain_ms) * (self.context - self.timed_context)
        if profile.target_shape:
            modelled_ms = self._modelled_ms(self.size, WIDTHS, self.context) - self._modelled_ms(self.size, WIDTHS)
            added_ms, attention_ms = added_ms or modelled_ms[0], modelled_ms - modelled_ms[0]
        if not added_ms and not profile.target_shape:
            growth = (_DOUBLING_CONTEXT + self.context) / (_DOUBLING_CONTEXT + self.timed_context) - 1
            most_ms = growth * (profile.target_ms * self.size if growth > 0 else plain_ms)
            return ranged(0, min(most_ms, 0), max(most_ms, 0)), attention_ms
        ends = np.maximum([added_ms, added_ms / CONTEXT_ERROR, added_ms * CONTEXT_ERROR], -0.9 * plain_ms)
        figure = ends[0] if self.carries or profile.verify_context_ms else 0
        return ranged(figure, ends.min(), ends.max()), attention_ms

    def prefill_token_ms(self) -> np.ndarray:
        """Return the ranged time that one request's prompt token takes."""
        profile, spread = self.profile, self.spread
        if profile.has_prefill:
            growth = ranged(1.0)
            if self.is_far and self.has_physics:  # A prompt's mean token has half of it as context.
                far, near = (self._modelled_ms(1, PREFILL_TOKENS, n / 2) for n in (self.context, self.timed_context))
                ends = far / near - 1, (far / near - 1) / CONTEXT_ERROR, (far / near - 1) * CONTEXT_ERROR
                growth = 1 + ranged(ends[0], min(ends), max(ends)).clip(-0.9)
            elif self.is_far:
                most = (2 * _DOUBLING_CONTEXT + self.context) / (2 * _DOUBLING_CONTEXT + self.timed_context)
                growth = ranged(1.0, min(most, 1), max(most, 1))
            estimated = ranged(1, 1 / 2, 2) if profile.basis == "estimated" else 1
            return profile.prefill_token_ms * growth * estimated
        # A prompt's token costs no more than one in the widest pass that was timed.
        widest = max(profile.verify_ms, default=1)
        widest_ms = float(profile.verify(widest)) / widest
        if not self.has_physics:
            return ranged(0, 0, min(widest_ms, max(spread.token_steps * profile.target_ms, widest_ms * (widest > 1))))
        modelled_ms = self._modelled_ms(1, PREFILL_TOKENS, self.context / 2) / PREFILL_TOKENS
        figure = modelled_ms * (self.conditions.with_prefill and self.carries)
        most_ms = max(spread.high * modelled_ms, widest_ms * (widest > LOCAL_TOKENS))
        return ranged(figure, spread.low * modelled_ms, most_ms)
