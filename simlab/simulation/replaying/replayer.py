"""The replay of any setting on one row group of a trace, and the plan that the oracle follows in it."""

from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from simlab.core.compiling import njit
from simlab.core.errors import SimlabError, Unanswerable
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.drafters.base import Drafter
from simlab.drafters.stack import parts_of
from simlab.drafters.table import CLOSED, FIRST, KNOWN, MATCHED, OF_THE_DRAFT, DraftTable, RoundRule, room_at
from simlab.drafters.trees import drafter_under
from simlab.policies import Policy, Setting
from simlab.policies.runner import running
from simlab.policies.traits import Retrace, traits
from simlab.simulation.counts import LOG_COLUMNS, N_BACKLOGS, N_SCALARS, Costs, Rounds, leaves_backlog
from simlab.simulation.options import Options
from simlab.simulation.prices import step_ms
from simlab.simulation.replaying import loop
from simlab.simulation.replaying.binding import CompiledLoop, interpreted_hooks, run_interpreted
from simlab.simulation.replaying.loop import prefill
from simlab.simulation.replaying.stacking import StackedRounds, Stacking, compiles
from simlab.traces import Header, RowGroup
from simlab.traces.row_group import offsets_of

Signals = dict[str, tuple[np.ndarray, int]]  # Each signal has its values, and its width as in `binding.Widths`.

_NO_PLAN = np.zeros((0, 2), np.int32)
_REPEATED_REQUESTS = 3  # This many requests are replayed twice, to check that a user's code is deterministic.


def can_compile(setting: Setting, drafter: Drafter, options: Options) -> bool:
    return options.compiled and not traits(setting).obstacle and compiles(drafter)


def round_rule_of(header: Header, drafter: Drafter, options: Options) -> RoundRule:
    """Return the rule of the options' engine. A log holds an engine's rounds already."""
    engine = options.named_engine
    return engine.rounds_for(header, drafter) if engine and not drafter.traits.is_log else RoundRule()


def _unrepeatable(policy: Policy, drafter: Drafter) -> str:
    if compiles(drafter):
        return (
            f"'{policy.spec}' gives other rounds when it meets the same requests again, so its figures would not "
            "repeat. Keep its state on `self` or in `simlab.memory`, not in a global, and draw random numbers from "
            "`random` or `numpy.random`, which --seed fixes."
        )
    return (
        f"The drafter '{drafter.spec}' gives other rounds under '{policy.spec}' when it meets the same requests again, "
        "so a live run would not match them. Keep its state on `self`, not in a global or on its class, and give it a "
        "seeded generator of its own for random numbers."
    )


def logged_rounds(row_group: RowGroup) -> Rounds:
    """Return the rounds of a log, as they ran."""
    emitted, drafted, accepted, passes = (row_group[f"round_{n}"] for n in ("tokens", "drafted", "accepted", "passes"))
    before = offsets_of(emitted.values)
    starts = before[:-1] - np.repeat(before[emitted.offsets[:-1]], emitted.sizes)
    shortest = accepted if row_group.header.drafts_assumed else drafted
    columns = [starts, *(column.values for column in (drafted, accepted, passes, emitted, drafted, shortest))]
    return Rounds(np.stack(columns, axis=1).astype(np.int32), emitted.offsets, row_group["prompt"].sizes)


class Replayer:
    """The replay of one row group. `table` and `signals` replace the drafter's, as with a log's imputed drafts."""

    def __init__(
        self,
        row_group: RowGroup,
        drafter: Drafter,
        options: Options,
        compiled: Container[type] = (),
        table: DraftTable | None = None,
        signals: Signals | None = None,
    ) -> None:
        self.round_rule = round_rule_of(row_group.header, drafter, options)
        if self.round_rule.past_eos:
            row_group = replace(row_group, header=row_group.header.model_copy(update={"eos": []}))
        self.row_group, self.drafter, self.options = row_group, drafter, options
        self.compiled = compiled  # The job has chosen to compile the loops of these policy classes.
        self._table, self._signals = table, signals or {}
        # The policy and the drafter carry this over from the row group before. It is empty for the first.
        self.memory: dict[str, Any] = {}
        self.keeps_drafts = False  # If true, the rounds of a drafter that has no table hold its drafts.

    @cached_property
    def table(self) -> DraftTable:
        return self._table_of(self.drafter) if self._table is None else self._table

    def _table_of(self, drafter: Drafter) -> DraftTable:
        return self.round_rule.applied_to(drafter.table(self.row_group))

    @cached_property
    def prompt_tokens(self) -> np.ndarray:
        """The length at which each request's prompt is priced."""
        return self.options.priced_prompts(self.row_group["prompt"].sizes)

    @cached_property
    def _stacking(self) -> Stacking:
        return Stacking(self.row_group, self.drafter, self.round_rule)

    def _width(self, signal: str) -> int:
        return OF_THE_DRAFT if signal in self.drafter.draft_signals else self.drafter.signals[signal]

    def signal(self, name: str) -> tuple[np.ndarray, int]:
        if name not in self._signals:
            self._signals[name] = self.drafter.signal(self.row_group, name), self._width(name)
        return self._signals[name]

    def signal_values(self, names: tuple[str, ...]) -> tuple[np.ndarray, ...]:
        """Return these signals as the loop takes them. numba needs at least one array in the tuple."""
        return tuple(self.signal(name)[0] for name in names) or (np.zeros(0),)

    def refuse(self, policy: Policy, status: int, row: int, depth: int) -> NoReturn:
        if status == loop.WANTS_REUSE:
            raise Retrace(reuses=True)
        end = f"the recorded depth of {self.drafter.traits.depth or 'this trace'}"
        if (self.drafter.traits.depth or 0) >= depth:
            end = "the end of a recorded draft that stops short of the trace's depth"
        cause = {
            loop.TOO_SHALLOW: f"drafts past {end}. "
            f"It needs a depth of {depth} or more: {self.drafter.how_to_deepen(depth)}, or cap its drafts.",
            loop.TOO_LONG: f"drafts more than {MAX_DRAFT_TOKENS} tokens, the limit. Cap its drafts.",
            loop.BIASED: "drops sampled tokens for their own confidence, which would bias the output. "
            "Record with --draft-sampling greedy.",
        }[status]
        raise Unanswerable(f"{self.row_group.where(row)}: '{policy.spec}' {cause}")

    def rule(self, policy: Policy, table: DraftTable, costs: Costs | None) -> loop.Rule:
        behaviour, plan, sampled = traits(policy), _NO_PLAN, self.drafter.traits.sampled
        if behaviour.asks_costs and costs is None:
            raise SimlabError(f"'{policy.spec}' asks for costs, so it needs a hardware profile.")
        if behaviour.planned and costs:
            cap = min(policy.max, MAX_DRAFT_TOKENS)
            plan, row, depth = _plan_lengths(table, self.prompt_tokens, cap, costs.weights, self.options.cache_reuse)
            if row >= 0:
                self.refuse(policy, loop.TOO_SHALLOW, row, depth)
        return loop.Rule(
            remembers=behaviour.remembers or behaviour.reuses,
            learns=behaviour.learns,
            reuses=behaviour.reuses,
            cache_reuse=self.options.cache_reuse,
            drop_biases=sampled and behaviour.judges_tokens,
            discard_biases=sampled and behaviour.stops,
            has_eos=bool(self.row_group.header.eos),
            counts_eos=self.round_rule.counts_eos,
            rereads=self.round_rule.rereads,
            overruns=self.round_rule.past_eos,
            plan=plan,
            batch_size=self.options.batch_size,
        )

    def _run(self, policy: Policy, costs: Costs | None, memory: dict[str, Any], requests: int) -> Rounds:
        """Return the rounds of the first `requests` requests."""
        names, sampled, learnt = traits(policy).signals, self.drafter.traits.sampled, memory.setdefault("policy", {})
        if self.drafter.has_table:
            drafter, state = drafter_under(self.drafter, policy), None
            table = self.table if drafter is self.drafter else self._table_of(drafter)
        else:
            if "drafter" not in memory:
                memory["drafter"] = [part.new_memory(policy) for part in parts_of(self.drafter)]
            state = self._stacking.new_state(names, memory["drafter"], self.keeps_drafts)
            table = state.tables[0]
        rule, table = self.rule(policy, table, costs), table._replace(offsets=table.offsets[: requests + 1])
        log = np.empty((table.offsets[-1], LOG_COLUMNS + rule.reuses), np.int32)  # Reuse adds the column BEFORE_REUSE.
        edges = np.zeros(len(table.offsets), np.int64)
        signals = state or self.signal_values(names)
        widths = {name: self._width(name) if state else self.signal(name)[1] for name in names}
        arguments = (table, signals, rule, np.empty(loop.SPARE_SHAPE, np.int32), log, edges)
        if type(policy) in self.compiled and can_compile(policy, self.drafter, self.options):
            compiled = CompiledLoop.of(policy, widths, self._stacking.kernels if state else ())
            outcome = compiled.replay(policy, learnt, sampled, costs, *arguments)
        else:
            with running(policy, self.options.seed, self.drafter.signals, sampled, costs, learnt) as runner:
                hooks = interpreted_hooks(runner.traits, self.row_group.ids, widths)
                if state:
                    hooks |= self._stacking.interpreted_hooks(names, memory["drafter"], runner.traits.picks)
                outcome = run_interpreted(runner, hooks, *arguments)
        if outcome[0] != loop.DONE:
            self.refuse(policy, *outcome)
        if not state:
            return Rounds(log[: edges[-1]], edges, self.prompt_tokens)
        rounds = StackedRounds(log[: edges[-1]], edges, self.prompt_tokens)
        rounds.state = state
        return rounds

    def _first_requests(self, policy: Policy, costs: Costs | None, memory: dict[str, Any]) -> np.ndarray:
        """Return the log of the first few requests. The user did not ask for this run, so it leaves no record."""
        from simlab.policies.user.isolation import undoing_global_changes  # Its imports would slow every start.

        with undoing_global_changes(policy):
            return self._run(policy, costs, memory, _REPEATED_REQUESTS).log

    def check_repeats(self, policy: Policy, costs: Costs | None) -> None:
        """Refuse an interpreted policy that gives other rounds when it meets the same requests again."""
        if not np.array_equal(self._first_requests(policy, costs, {}), self._first_requests(policy, costs, {})):
            raise SimlabError(_unrepeatable(policy, self.drafter))

    def rounds(self, setting: Setting, costs: Costs | None = None) -> Rounds:
        """Return the setting's rounds. `costs` is for a policy that asks. A user's policy may raise `Retrace`."""
        if not isinstance(setting, Policy):
            return logged_rounds(self.row_group)._replace(prompt_tokens=self.prompt_tokens)
        # A drafter's memory may be large, so it is not copied, and the check below is made only while it is empty.
        can_repeat, before = "drafter" not in self.memory, {"policy": dict(self.memory.get("policy", {}))}
        rounds = self._run(setting, costs, self.memory, len(self.row_group))
        if can_repeat and (traits(setting).obstacle or not compiles(self.drafter)):
            # A user's code may read anything, so check that it does the same a second time.
            again = self._first_requests(setting, costs, before)
            if not np.array_equal(again, rounds.log[: len(again)]):
                raise SimlabError(_unrepeatable(setting, self.drafter))
        return rounds


@njit(cache=True, nogil=True, interprets=True)
def _plan_lengths(
    table: DraftTable, priced_prompts: np.ndarray, cap: int, weights: np.ndarray, cache_reuse: bool
) -> tuple[np.ndarray, int, int]:
    """Return the oracle's plan: the draft length at each position that leaves the least time to the end.

    The plan has the shape [positions, 2], by whether a block drafter's cache is warm. It is followed by the first
    request in which a correct draft runs past the recording, or -1, and by the depth that the trace needs.
    """
    entries, spent, size, round_ms = table.entries, table.passes, table.block_size, weights[N_SCALARS:]
    plan, left_ms = np.zeros((len(entries), 2), np.int32), np.zeros((len(entries) + 1, 2))
    last_dip = 0  # A draft that is sure to be rejected can pay only where the verify curve falls.
    for length in range(1, cap + 1):
        if round_ms[length] < round_ms[length - 1]:
            last_dip = length
    faulty, depth = -1, 0
    for request in range(len(table.offsets) - 1):
        base, end = table.offsets[request], table.offsets[request + 1]
        for at in range(end - 1, base - 1, -1):
            known, right = entries[at, KNOWN], entries[at, MATCHED]
            context = table.prompt_tokens[request] + at - base
            longest = min(cap, table.cap, room_at(table, at - base))
            if longest > known and (entries[at, CLOSED] or not table.bounds):
                if right == known and not entries[at, CLOSED] and at + right + 1 < end:
                    faulty, depth = request if faulty < 0 else faulty, max(depth, longest)
                longest = known
            for warm in range(2 if size and cache_reuse else 1):
                saved, least_ms, best = context // size * size if warm else -1, np.inf, 0
                for length in range(min(longest, max(right + (weights[N_BACKLOGS] > 0), last_dip)) + 1):
                    accepted, passes, kept = min(length, right), length * table.pass_rate, saved
                    if len(spent) and length:
                        passes = spent[entries[at, FIRST] + length - 1]
                        if size:
                            extra, kept = prefill(size, context, length, saved)
                            passes += extra
                    priced, has_backlog = priced_prompts[request] + at - base, leaves_backlog(accepted, passes)
                    total_ms = step_ms(weights, length, passes, priced, has_backlog, accepted)
                    if at + accepted + 1 < end:
                        stays = cache_reuse and kept >= 0 and context + accepted + 1 < kept + size
                        total_ms += left_ms[at + accepted + 1, int(stays)]
                    if total_ms < least_ms:
                        least_ms, best = total_ms, length
                plan[at, warm] = best
                left_ms[at, warm] = least_ms
    return plan, faulty, depth
