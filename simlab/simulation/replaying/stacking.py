"""Replay for drafters with no precomputed table: stacks, and those whose drafts depend on the rounds so far.

Such a drafter is asked as each round begins, and its answer becomes that position's entry in a table of its own. The
round itself is the usual one, on the table of the first drafter that offers a draft. Compiled, a drafter is asked
through its kernels; interpreted, through the proposer that also serves the live decoder.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simlab.core.compiling import functions_from
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.drafters.base import Drafter, Proposer
from simlab.drafters.kernels import KernelDrafter, Kernels, counted
from simlab.drafters.stack import CERTAIN, Member, Stacked, parts_of
from simlab.drafters.table import (
    CLOSED,
    ENDLESS,
    ENTRY_COLUMNS,
    KNOWN,
    MATCHED,
    SPLIT,
    DraftTable,
    RoundRule,
    check_token_ids,
    histories,
    new_table,
    room_at,
)
from simlab.policies.runner import Runner
from simlab.simulation.counts import ACCEPTED, DRAFTED, EMITTED, Rounds
from simlab.traces import RowGroup

table_step: Any = None  # This becomes `replaying.loop.step`, bound to the current policy.
# Each hook takes the `StackState`. `ask` writes a draft at the start of its member's `tokens`, and returns its length.
open_request: Any = None
ask: Any = None
tell: Any = None
close_request: Any = None
pick: Any = None  # It takes the policy and its draft, and returns the member that the policy picks.
PICKS = False  # This is a constant, so that the loop compiles without that hook.
HOOKS = ("open_request", "ask", "tell", "close_request")
_REQUEST, _KEPT = range(2)


class StackState(NamedTuple):
    """The state that the loop is given in place of one drafter's signals. Its tuples have an item for each member."""

    tables: tuple[DraftTable, ...]
    signals: tuple[tuple[np.ndarray, ...], ...]
    kernel_arrays: Any  # These are the arrays of each kernel drafter.
    is_asked: np.ndarray  # A member that is not asked has a complete table.
    match_lengths: np.ndarray  # Its shape is [members, positions]. Only the members that are asked fill it.
    tokens: np.ndarray  # This holds each request's prompt and output.
    edges: np.ndarray  # These are the boundaries between the requests in `tokens`.
    winners: np.ndarray  # For each round, this is the member that was left to draft it.
    counts: np.ndarray  # This holds the current _REQUEST, and how many tokens are _KEPT.
    kept: np.ndarray  # The asked members' verified drafts lie here end to end. It is empty if they are not wanted.


class StackedRounds(Rounds):
    state: StackState

    @property
    def winners(self) -> np.ndarray:
        return self.state.winners[: len(self.log)]


def step(
    policy: Any,
    draft: Any,
    table: DraftTable,
    state: StackState,
    rule: Any,
    cursor: Any,
    spare: Any,
    log: Any,
    row: int,
) -> tuple[Any, int, int]:
    """Run one round on the table of the first member that offers a draft, or of the one that the policy picks.

    Return what `loop.step` does.
    """
    counts, at, end = state.counts, cursor.base + cursor.start, cursor.prompt + cursor.start
    counts[_REQUEST] += not cursor.start
    history = state.tokens[state.edges[counts[_REQUEST]] : state.edges[counts[_REQUEST] + 1]]
    if not cursor.start:
        open_request(state, history, end)
    winner, last, room = 0, len(state.tables), room_at(table, cursor.start)
    if PICKS:
        draft.start, draft.context, draft.remaining, draft.length = cursor.start, end, room, 0
        winner = pick(policy, draft)
        last = winner + 1
    for member in range(winner, last if room else 0):
        winner, entries, tokens = member, state.tables[member].entries, state.tables[member].tokens
        if state.is_asked[member]:
            size, matched = ask(state, member, history, end, at), 0
            while matched < min(size, len(history) - end) and tokens[matched] == history[end + matched]:
                matched += 1
            entries[at, SPLIT], entries[at, KNOWN], entries[at, MATCHED] = size, size, matched
        if entries[at, KNOWN] or not entries[at, CLOSED]:
            break
    after, status, wanted = table_step(
        policy, draft, state.tables[winner], state.signals[winner], rule, cursor, spare, log, row
    )
    state.winners[row] = winner
    if state.is_asked[winner] and log[row, DRAFTED]:
        tell(state, winner, int(log[row, DRAFTED]), int(log[row, ACCEPTED]), int(log[row, EMITTED]))
        for index in range(min(log[row, DRAFTED], ENDLESS) if len(state.kept) else 0):
            state.kept[counts[_KEPT]] = state.tables[winner].tokens[index]
            counts[_KEPT] += 1
    if after.start >= after.size:
        close_request(state, history, len(history))
    return after, status, wanted


def compiled_hooks(kernels: tuple[Kernels | None, ...]) -> dict[str, Any]:
    """Return the hooks for members that have these kernels."""
    bodies: dict[str, list[str]] = {
        "open_request(state, history, end)": ["begin_{0}(state.kernel_arrays[{0}], history, end)"],
        "ask(state, member, history, end, at)": [
            "if member == {0}:",
            "    size, match = offer_{0}(state.kernel_arrays[{0}], history, end, state.tables[{0}].tokens)",
            "    state.match_lengths[{0}, at] = match if size else 0",
            "    return size",
        ],
        "tell(state, member, drafted, accepted, emitted)": [
            "if member == {0}:",
            "    learn_{0}(state.kernel_arrays[{0}], counted(drafted, accepted, emitted))",
        ],
        "close_request(state, history, end)": ["finish_{0}(state.kernel_arrays[{0}], history, end)"],
    }
    asked = {index: member for index, member in enumerate(kernels) if member}
    scope = {f"{name}_{index}": kernel for index, member in asked.items() for name, kernel in member._asdict().items()}
    scope["counted"] = counted
    for head, body in bodies.items():
        bodies[head] = [*(line.format(index) for index in asked for line in body), "return 0"]
    return functions_from(bodies, scope)


def kernels_of(drafter: Drafter) -> tuple[Kernels | None, ...]:
    """Return each member's kernels, or None for one that has none. A drafter with a table has no members to ask."""
    if drafter.has_table:
        return ()
    return tuple(part.kernels if isinstance(part, KernelDrafter) else None for part in parts_of(drafter))


def compiles(drafter: Drafter) -> bool:
    return all(part.has_table or isinstance(part, KernelDrafter) for part in parts_of(drafter))


class Stacking:
    """The tables and signals of a drafter's members on one row group, which all settings share."""

    def __init__(self, row_group: RowGroup, drafter: Drafter, rule: RoundRule) -> None:
        self.row_group, self.drafter, self.parts, self._rule = row_group, drafter, parts_of(drafter), rule
        self.members = drafter.members if isinstance(drafter, Stacked) else (Member(drafter, drafter.spec),)
        self.kernels = kernels_of(drafter)
        for part in self.parts:
            if not part.has_table:
                check_token_ids(row_group, part.name)
        self._tokens, self._edges = histories(row_group)
        self._tables = [part.table(row_group) if part.has_table else None for part in self.parts]
        self._signals: dict[tuple[int, str], np.ndarray] = {}

    def _table(self, index: int) -> DraftTable:
        if (table := self._tables[index]) is None:
            table = new_table(self.row_group, np.zeros(ENDLESS, np.int32))
            entries = np.zeros((table.offsets[-1], ENTRY_COLUMNS), np.int32)
            entries[:, CLOSED] = 1
            table = table._replace(entries=entries, pass_rate=int(self.members[index].drafter.cost.passes))
        return self._rule.applied_to(table._replace(cap=min(table.cap, self.members[index].cap)))

    def _signal(self, index: int, name: str, table: DraftTable, match_lengths: np.ndarray) -> np.ndarray:
        part = self.members[index].drafter
        if name in part.signals and part.has_table:
            if (index, name) not in self._signals:
                self._signals[index, name] = part.signal(self.row_group, name)
            return self._signals[index, name]
        if name in self.drafter.draft_signals:
            return match_lengths if isinstance(part, KernelDrafter) else np.zeros(len(table.entries))
        size = len(table.tokens) * (self.drafter.signals[name] or 1)
        return np.empty(size) if name in part.signals else np.full(size, CERTAIN[name])

    def new_state(self, names: tuple[str, ...], memories: list[Any], keeps_drafts: bool) -> StackState:
        """Return the state before the first round, for a policy that reads the signals with these names."""
        positions, longest = int(self.row_group.tokens.sum()), int(np.diff(self._edges).max())
        match_lengths, parts = np.zeros((len(self.members), positions)), self.parts
        tables = tuple(self._table(index) for index in range(len(parts)))
        return StackState(
            tables=tables,
            signals=tuple(
                tuple(self._signal(index, name, table, match_lengths[index]) for name in names) or (np.zeros(0),)
                for index, table in enumerate(tables)
            ),
            kernel_arrays=tuple(
                part.arrays(memory, longest) if isinstance(part, KernelDrafter) else 0
                for part, memory in zip(parts, memories)
            ),
            is_asked=np.array([not part.has_table for part in parts]),
            match_lengths=match_lengths,
            tokens=self._tokens,
            edges=self._edges,
            winners=np.zeros(positions, np.int8),
            counts=np.array([-1, 0]),
            kept=np.empty(positions * ENDLESS if keeps_drafts else 0, np.int32),  # It takes memory only as it fills.
        )

    def interpreted_hooks(self, names: tuple[str, ...], memories: list[Any], picks: bool) -> dict[str, Any]:
        eos, parts = self.row_group.header.eos, self.parts
        proposers: dict[int, Proposer] = {}
        sequence: list[int] = []  # Proposers are never shown more of the history than this.

        def seen(history: np.ndarray, end: int) -> list[int]:
            sequence.extend(history[len(sequence) : end].tolist())
            return sequence

        def open_request(state: StackState, history: np.ndarray, end: int) -> None:
            sequence.clear()
            for member in np.flatnonzero(state.is_asked).tolist():
                proposers[member] = parts[member].proposer_with(memories[member], eos)
                proposers[member].prefill(history[:end].tolist())

        def ask(state: StackState, member: int, history: np.ndarray, end: int, at: int) -> int:
            proposer, part, size = proposers[member], parts[member], 0
            if (draft_signals := proposer.look(seen(history, end))) is None:
                return 0
            signals = {name: values for name, values in zip(names, state.signals[member]) if name in part.signals}
            for name in part.draft_signals:
                if name in signals:
                    signals.pop(name)[at] = draft_signals[name]
            for proposal in itertools.islice(proposer.propose(sequence, tuple(signals)), MAX_DRAFT_TOKENS):
                state.tables[member].tokens[size] = proposal.token
                for name, values in signals.items():
                    values.reshape(-1, part.signals[name] or 1)[size] = proposal.signals[name]
                size += 1
                if proposer.ends_at_eos and proposal.token in eos:
                    break
            return size

        def tell(state: StackState, member: int, drafted: int, accepted: int, emitted: int) -> None:
            proposers[member].verified(drafted, accepted, emitted)

        def close_request(state: StackState, history: np.ndarray, end: int) -> None:
            for proposer in proposers.values():
                proposer.finish(seen(history, end))

        hooks: dict[str, Any] = dict(zip(HOOKS, (open_request, ask, tell, close_request)))
        if picks:  # The round's scratch fields are cleared before the pick, so that they keep what it sets.
            specs = [member.spec for member in self.members]
            hooks |= {"PICKS": True, "pick": partial(Runner.pick_drafter, names=specs), "clear": lambda runner: None}
        return hooks
