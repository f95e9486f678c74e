"""A stack asks its drafters in turn. The first that offers a draft wins the round, and it alone learns from it.

A policy that defines `pick_drafter` names the one to ask instead.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_STACK_DRAFTERS, check_range
from simlab.drafters.base import Drafter, DrafterTraits, Proposal, Proposer
from simlab.drafters.borrowed import Borrowed
from simlab.drafters.methods import Cost, Method
from simlab.drafters.recorded import Absent, RecordedDrafter
from simlab.drafters.table import ENDLESS
from simlab.policies import Setting
from simlab.policies.traits import is_plain, traits
from simlab.traces import Header

# A drafter that copies is certain of its tokens, so a policy that reads these signals lets a copy pass.
CERTAIN = {"confidence": 1.0, "top10_mass": 1.0, "entropy": 0.0, "acceptance": 1.0}


def check_stack_size(members: int) -> None:
    check_range("The number of drafters in a stack", members, 1, MAX_STACK_DRAFTERS)


class Member(NamedTuple):
    drafter: Drafter
    spec: str
    cap: int = ENDLESS  # This limits the drafts of this member alone.


@dataclass(frozen=True)
class Stacked(Drafter):
    """A stack whose `recorded` member has been resolved against a trace."""

    name = "stack"

    members: tuple[Member, ...]

    def __post_init__(self) -> None:
        check_stack_size(len(self.members))
        if sum(drafter.cost.passes and not isinstance(drafter, Borrowed) for drafter in self.parts) > 1:
            raise SimlabError(f"'{self.spec}' has several models, but a profile prices one.")

    @property
    def parts(self) -> tuple[Drafter, ...]:
        return tuple(member.drafter for member in self.members)

    @property
    def main(self) -> Drafter:
        """The drafter that has a model, or else the last one."""
        return next((drafter for drafter in self.parts if drafter.cost.passes), self.parts[-1])

    @property
    def spec(self) -> str:
        return "+".join(member.spec for member in self.members)

    @property
    def options(self) -> dict[str, Any]:
        return {f"{drafter.name}_{key}": value for drafter in self.parts for key, value in drafter.options.items()}

    @property
    def method(self) -> Method:  # type: ignore[override]
        return self.main.method

    @property
    def cost(self) -> Cost:
        # A round's counts do not say which member drafted, so a member's own cost can enter only the range.
        is_free = all(drafter.cost.token_ms == 0 for drafter in self.parts)
        return self.main.cost._replace(token_ms=0.0 if is_free else None)

    @property
    def remembers(self) -> bool:
        return any(drafter.remembers for drafter in self.parts)

    @property
    def lengths(self) -> list[int | None]:
        """The draft length that an engine's settings would give each member, where that is settled."""
        return [drafter.traits.engine_length or (cap if cap < ENDLESS else None) for drafter, _, cap in self.members]

    @cached_property
    def traits(self) -> DrafterTraits:
        main = self.main.traits
        return DrafterTraits(
            model=main.model,
            vocab_sizes=main.vocab_sizes,
            depth=main.depth,
            own_signals=main.own_signals,
            longest=max(filter(None, (drafter.traits.longest for drafter in self.parts)), default=None),
            engine_length=max(filter(None, self.lengths), default=None),
            sampled=any(drafter.traits.sampled for drafter in self.parts),
            has_tokens=all(drafter.traits.has_tokens for drafter in self.parts),
        )

    @property
    def draft_signals(self) -> tuple[str, ...]:  # type: ignore[override]
        """The members' whole-draft signals, unless a member has one by token. A member that lacks one gives 0."""
        names = dict.fromkeys(name for drafter in self.parts for name in drafter.draft_signals)
        by_token = {name for drafter in self.parts for name in drafter.signals if name not in drafter.draft_signals}
        return tuple(name for name in names if name not in by_token)

    @property
    def signals(self) -> Mapping[str, int]:
        def has(drafter: Drafter, name: str, width: int) -> bool:
            if name in drafter.signals:
                return drafter.signals[name] == width and name not in drafter.draft_signals
            return name in CERTAIN and not width and not drafter.cost.passes

        named = {name: width for drafter in self.parts for name, width in drafter.signals.items()}
        shared = {name: width for name, width in named.items() if all(has(part, name, width) for part in self.parts)}
        return shared | dict.fromkeys(self.draft_signals, 0)

    def _how_to_get(self, signal: str) -> str:
        lacking = next((member for member in self.members if signal not in member.drafter.signals), self.members[0])
        return f"In a stack every drafter must give it, and '{lacking.spec}' does not."

    def refusal(self, setting: Setting) -> str | None:
        if any(drafter.traits.is_log for drafter in self.parts):
            return "a log shows its drafter only where that run's rounds began, so it cannot stand in a stack."
        if isinstance(self.main, Borrowed) and not (traits(setting).picks or is_plain(setting)):
            return "it has no method pick_drafter, to choose among several traces. `simlab sweep` ranks them."
        absent = next((drafter for drafter in self.parts if isinstance(drafter, Absent)), None)
        return absent.refusal(setting) if absent else super().refusal(setting)

    def columns(self, header: Header, signals: Iterable[str]) -> list[str]:
        wanted = list(signals)
        each = (drafter.columns(header, [name for name in wanted if name in drafter.signals]) for drafter in self.parts)
        return list(dict.fromkeys(column for columns in each for column in columns))

    def estimates(self, setting: Setting) -> bool:
        return any(drafter.estimates(setting) for drafter in self.parts)

    def caveats(self, settings: list[Setting]) -> list[str]:
        return [note for drafter in self.parts for note in drafter.caveats(settings)]

    def new_memory(self, setting: Setting) -> list[Any]:
        return [drafter.new_memory(setting) for drafter in self.parts]

    def proposer_with(self, memory: list[Any], eos: list[int], recorded: Proposer | None = None) -> Proposer:
        """Return the stack's Proposer, in which `recorded` proposes for the model."""
        proposers = [
            (recorded or Proposer()) if isinstance(drafter, RecordedDrafter) else drafter.proposer_with(state, eos)
            for drafter, state in zip(self.parts, memory)
        ]
        return _StackProposer(self.members, proposers)


def parts_of(drafter: Drafter) -> tuple[Drafter, ...]:
    """Return the drafters of a stack, or else the drafter itself."""
    return drafter.parts if isinstance(drafter, Stacked) else (drafter,)


class _StackProposer(Proposer):
    def __init__(self, members: tuple[Member, ...], proposers: list[Proposer]) -> None:
        self._members, self._proposers, self._prompt_tokens = members, proposers, 0
        self._winner, self._cap = Proposer(), 0

    @property
    def passes(self) -> int:  # type: ignore[override]
        return sum(proposer.passes for proposer in self._proposers)

    @property
    def ends_at_eos(self) -> bool:  # type: ignore[override]
        return self._winner.ends_at_eos

    def prefill(self, prompt: list[int]) -> None:
        self._prompt_tokens = len(prompt)
        for proposer in self._proposers:
            proposer.prefill(prompt)

    def look(self, sequence: list[int]) -> dict[str, float] | None:
        for member, proposer in zip(self._members, self._proposers):
            if member.drafter.traits.drafts_first_token or len(sequence) > self._prompt_tokens:
                self._winner, self._cap = proposer, member.cap
                if (signals := proposer.look(sequence)) is not None:
                    return signals
        return None

    def propose(self, sequence: list[int], wanted: tuple[str, ...]) -> Iterator[Proposal]:
        certain = {name: CERTAIN[name] for name in wanted if name in CERTAIN}
        for _, proposal in zip(range(self._cap), self._winner.propose(sequence, wanted)):
            yield proposal._replace(signals=certain | proposal.signals)

    def verified(self, drafted: int, accepted: int, emitted: int) -> None:
        self._winner.verified(drafted, accepted, emitted)

    def finish(self, sequence: list[int]) -> None:
        for proposer in self._proposers:
            proposer.finish(sequence)
