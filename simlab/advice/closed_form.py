"""Prices the mean step of a curve under a profile, with no trace."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from simlab.advice.curve import Curve, StepPricer
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.drafters.methods import FREE, Cost, known_method
from simlab.engines.profiling.from_runs import stall_ms
from simlab.engines.run import Run
from simlab.hardware.caveats import untimed_parts
from simlab.hardware.passes import passes_of
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import FIGURE, Conditions
from simlab.simulation.counts import Steps, in_any
from simlab.simulation.prices import Charges, Prices
from simlab.traces.tree_shape import TreeShape

_DRAFT_MODEL_COST = Cost()


def cost_of(method: str | None) -> Cost:
    return known.cost if (known := known_method(method)) else _DRAFT_MODEL_COST


def _charges(curve: Curve, method: str | None, k: int) -> Charges:
    """Return what replay charges this drafter where its drafts are set to k tokens, or its trees to k steps."""
    cost, tree = cost_of(method), curve.runs[0].tree
    if tree:
        return Charges(cost.for_trees(), tree=TreeShape(tree.topk, k), method=method or "")
    width = k + 1 if curve.priors.drafts == "block" else 0
    return Charges(cost._replace(width=width), reads_signals=curve.cut_short, method=method or "")


def _timer(profile: Profile, conditions: Conditions) -> Callable[[Charges, Steps], np.ndarray]:
    """Return a function that gives the times of some steps, as [3 ends of the range, steps]."""
    prices = cache(partial(Prices, [profile], conditions=conditions))

    def mean_ms(charges: Charges, steps: Steps) -> np.ndarray:
        context = conditions.context or prices(charges).passes[0].context_tokens
        return prices(charges).with_ends.step_times(steps._replace(context=context)).total_ms.T

    return mean_ms


def plain_step_ms(profile: Profile, conditions: Conditions) -> float:
    return _timer(profile, conditions)(Charges(FREE, plain=True), Steps([0], 0, 0))[FIGURE].item()


def conditions_of(runs: list[Run], batch_size: int | None) -> Conditions:
    """Return the conditions under which these runs were made, as far as their logs say."""
    served = runs[0].streaming
    context = served.prompt_tokens + served.output_tokens / 2 if served else 0
    return Conditions(batch_size or 1, context, runs[0].engine or None, runs[0].model)


def untimed_for(profile: Profile, curve: Curve, conditions: Conditions, method: str | None) -> list[str]:
    """Name the parts of the curve's longest rounds that the profile has not timed."""
    longest, tree = int(curve.lengths[-1]), curve.runs[0].tree
    passes = passes_of(profile, _charges(curve, method, longest), conditions)
    return untimed_parts(passes, conditions.batch_size, tree.tokens - 1 if tree else longest)


def profile_pricing(profile: Profile, conditions: Conditions, method: str | None) -> StepPricer:
    """Return a function that prices a curve's mean step under a profile."""
    batch_size, mean_ms = conditions.batch_size, _timer(profile, conditions)
    plain_ms = plain_step_ms(profile, conditions)

    def plain_steps(curve: Curve) -> np.ndarray:
        (other_share, other_length), tree = curve.other_drafts, curve.runs[0].tree
        verified = np.full(len(curve.lengths), tree.tokens - 1) if tree else curve.drafted
        charges = [_charges(curve, method, int(k)) for k in curve.lengths]
        # A draft that is cut short has paid for the token that it dropped.
        passes = 1 if curve.priors.drafts == "block" else np.minimum(curve.drafted + curve.cut_short, curve.lengths)
        backlogs, accepted = in_any(curve.acceptance.whole_share, batch_size), curve.acceptance.accepted.value
        drafting = Steps(np.minimum(verified, MAX_DRAFT_TOKENS), passes, 0, backlogs, batch_size * accepted)
        by_charges = {one: mean_ms(one, drafting) for one in set(charges)}
        step_ms = curve.drafting_share * np.array([by_charges[one][:, at] for at, one in enumerate(charges)]).T
        step_ms += other_share * mean_ms(Charges(FREE), Steps([min(other_length, MAX_DRAFT_TOKENS)], 0, 0))
        step_ms += (1 - curve.drafting_share - other_share) * mean_ms(charges[0], Steps([0], 0, 0))
        step_ms += curve.tokens.value * stall_ms(profile, curve.runs[0], batch_size, cost_of(method).catches_up)
        return step_ms / (plain_ms + stall_ms(profile, curve.runs[0], batch_size, False))

    return plain_steps


def with_rereads(pricing: StepPricer, profile: Profile, conditions: Conditions, method: str | None) -> StepPricer:
    """Add the step in which llama.cpp reads the right tokens again after a rejection, if it must for this pair.

    Only for a head does it keep a recurrent target's state after each drafted token. That step yields a token too.
    """
    is_recurrent = profile.target_shape and profile.target_shape.state_values
    if conditions.engine != "llamacpp" or not is_recurrent or cost_of(method).reads_accepted:
        return pricing

    def plain_steps(curve: Curve) -> np.ndarray:
        tokens, whole = curve.tokens.value, curve.acceptance.whole_share
        reread = np.clip((tokens - whole * (curve.lengths + 1)) / np.maximum(1 - whole, 1e-9), 1, curve.lengths)
        reread_ms = _timer(profile, conditions)(Charges(FREE), Steps(reread, 0, 0))
        steps = pricing(curve) + (1 - whole) * reread_ms / plain_step_ms(profile, conditions)
        return steps * tokens / (tokens + 1 - whole)

    return plain_steps
