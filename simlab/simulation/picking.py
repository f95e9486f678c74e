"""The price of rounds whose drafter a policy picks. Each costs what its own drafter does.

A drafter that has sat out must read the tokens that it missed before it can draft again.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from simlab.core.errors import SimlabError
from simlab.drafters.base import Drafter
from simlab.drafters.borrowed import Borrowed
from simlab.drafters.specs import Stack, drafter_for
from simlab.drafters.stack import Stacked, parts_of
from simlab.hardware.passes import Passes
from simlab.hardware.profile import Profile
from simlab.hardware.target_passes import FIGURE, HIGH, LOW, Conditions, ranged
from simlab.policies import Setting
from simlab.policies.traits import traits
from simlab.simulation.counts import ACCEPTED, DRAFTED, EMITTED, PASSES, SHORTEST, Rounds, Steps, leaves_backlog
from simlab.simulation.options import Options
from simlab.simulation.pairing import Pricing
from simlab.simulation.prices import Prices, Times, charges_for
from simlab.simulation.replaying.stacking import StackedRounds
from simlab.simulation.schedules import Schedule
from simlab.traces import Trace


class _Teammate(Borrowed):
    profiles: dict[str, Profile]  # These hold its own cost, by the name of the team's profile.


def team_of(traces: dict[str, Trace], pricings: Sequence[list[Pricing]]) -> tuple[Stack, list[Pricing]]:
    """Return the drafters of these traces of one target's outputs, and a pricing for each machine that times them all.

    The target's times are those of the first drafter's profile.
    """
    headers = [trace.header for trace in traces.values()]
    if len({(tuple(one.eos), one.max_new_tokens, one.temperature) for one in headers}) > 1:
        raise SimlabError(f"{', '.join(traces)} differ in eos, max_new_tokens or temperature. Record them together.")
    if sum(bool(one.block_size) and one.kind == "block" for one in headers) > 1:
        raise SimlabError("A policy can pick among drafters of which one at most is a diffusion model with a cache.")
    if empty := [name for name, trace in traces.items() if trace.header.kind == "tokens"]:
        raise SimlabError(f"{empty[0]} holds no drafter to pick. Leave it out.")
    by_machine = [{pricing.machine: pricing for pricing in own} for own in pricings]
    team = [
        first._replace(
            profile=first.profile.model_copy(update={"name": name}),
            shared=next(filter(None, (own[name].shared for own in by_machine)), None),
        )
        for name, first in by_machine[0].items()
        if all(name in own for own in by_machine)
    ]
    if not team:
        raise SimlabError(
            f"No machine has a cost for each of {', '.join(traces)}. `simlab profile --target T --drafter A --drafter "
            "B` times them together."
        )
    members = [_Teammate(name, trace, drafter_for(trace.header)) for name, trace in traces.items()]
    for member, own in zip(members, by_machine):
        timed = ((one, own[one.machine].profile.for_method(member.method.name)) for one in team)
        member.profiles = {one.machine: one.profile.with_drafter(times, times.method) for one, times in timed}
    return Stack(*members), team


def pick_refusal(drafter: Drafter, setting: Setting, options: Options, under_load: bool) -> str | None:
    """Say why a policy that picks its drafters cannot be replayed, or return None if it can."""
    if not isinstance(drafter, Stacked):
        return "it picks among drafters. Give several traces of one target's outputs, or a stack as --drafter."
    if under_load or options.batch_size > 1 or options.engine or options.schedule != Options.schedule:
        return "it picks its drafters, which is replayed for one request at a time, on one device, with no --engine."
    if traits(setting).asks_costs:
        return "it reads a cost from its draft, but each drafter has its own. Make the costs parameters of the policy."
    return None


def _catching_up_ms(passes: Passes, missed: np.ndarray) -> np.ndarray:
    """Return the ranged time in which a drafter reads this many tokens, which is one more pass of that width.

    At best they ride along in its next pass, at the cost of a prompt's tokens. Unless such a pass was timed, each may
    take a pass of its own.
    """
    profile, pass_ms = passes.profile, passes.draft_ms
    least_ms = missed * profile.draft_prefill_token_ms
    figure = np.maximum(pass_ms[FIGURE] * profile.step_factor(np.maximum(missed, 1)) * (missed > 0), least_ms)
    is_timed = profile.draft_prefill_token_ms or profile.catchup_ms or profile.topk_factor
    return ranged(figure, least_ms, np.minimum(2 * figure if is_timed else np.inf, missed * pass_ms[HIGH]))


class PickedPrices(Prices):
    """The prices of each drafter that a policy may pick. What does not depend on the drafter is the first one's."""

    def __init__(self, members: list[Prices], ends: tuple[int, ...] = (FIGURE,)) -> None:
        vars(self).update({name: value for name, value in vars(members[0]).items() if name != "with_ends"})
        self.members, self._ends = members, ends

    @cached_property
    def with_ends(self) -> "PickedPrices":
        return PickedPrices([member.with_ends for member in self.members], (FIGURE, LOW, HIGH))

    def prefill_ms(self, prompt_tokens: np.ndarray, end: int = FIGURE) -> tuple[np.ndarray, np.ndarray]:
        """Every drafter reads the prompt."""
        target_ms, drafters_ms = zip(*(member.prefill_ms(prompt_tokens, end) for member in self.members))
        return target_ms[0], np.sum(drafters_ms, 0)

    def catching_up_ms(self, member: int, missed: np.ndarray) -> np.ndarray:
        """Return the time for a drafter to read so many tokens, as [rounds, profiles]."""
        prices = self.members[member]
        ends = np.repeat(self._ends, len(prices.passes) // len(self._ends))
        times_ms = [_catching_up_ms(passes, missed)[end] for passes, end in zip(prices.passes, ends)]
        return np.transpose(times_ms) * prices.charges.drafter.catches_up


def picked_prices(stack: Drafter, setting: Setting, profiles: list[Profile], conditions: Conditions) -> PickedPrices:
    members = []
    for part in parts_of(stack):
        own = [part.profiles[profile.name] for profile in profiles] if isinstance(part, _Teammate) else profiles
        members.append(Prices(own, charges_for(part, setting), conditions))
    return PickedPrices(members)


class Picking(Schedule):
    name = "picking"

    def turn_times(self, rounds: Rounds, prices: Prices) -> Times:
        assert isinstance(rounds, StackedRounds) and isinstance(prices, PickedPrices)
        log, contexts, requests = rounds.log, rounds.contexts, rounds.requests
        times = np.zeros((len(Times._fields), len(log), len(prices.profiles)))
        for index, member in enumerate(prices.members):
            own = rounds.winners == index
            drafted, accepted, passes, shortest = log[own][:, [DRAFTED, ACCEPTED, PASSES, SHORTEST]].T
            steps = Steps(drafted, passes, contexts[own], leaves_backlog(accepted, passes), accepted)
            longest = member.step_times(steps)
            short = member.step_times(steps._replace(drafted=shortest, passes=(passes - drafted + shortest).clip(0)))
            ends_ms = longest.total_ms, short.total_ms
            times[:, own] = longest._replace(least_ms=np.minimum(*ends_ms), most_ms=np.maximum(*ends_ms))
            # These count the tokens that other drafters' rounds emitted, since the request began and since this ran.
            others = np.cumsum(log[:, EMITTED] * ~own) - log[:, EMITTED] * ~own
            runs = np.flatnonzero(own & (log[:, PASSES] > 0))
            since_start = (others - others[rounds.offsets[requests]])[runs]
            is_first = np.diff(requests[runs], prepend=-1) > 0
            missed = np.where(is_first, since_start, np.diff(since_start, prepend=0))
            for field in ("total_ms", "drafter_ms", "least_ms", "most_ms"):
                times[Times._fields.index(field), runs] += prices.catching_up_ms(index, missed)
        return Times(*times)
