"""The loop over steps for a policy whose rounds depend on the batch, or on earlier requests.

The round is the same as in replay. `_bound_serve` fills in the hooks below for one policy, compiled or interpreted. One
policy object and one draft serve all the slots: `keep` saves a request's part of them, and `recall` restores it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from simlab.core.compiling import functions_from, jitable, njit, renamed
from simlab.drafters.stack import CERTAIN
from simlab.drafters.table import ENDLESS, FIRST, KNOWN, SECOND, SPLIT, DraftTable, token_index
from simlab.policies import Policy
from simlab.policies.base import COST_FIELDS, ROUND_FIELDS, Batch
from simlab.policies.runner import Runner, running
from simlab.policies.traits import Traits, traits
from simlab.policies.user.translation import BUFFER_ROOM
from simlab.simulation.counts import ACCEPTED, DRAFTED, LOG_COLUMNS, Costs
from simlab.simulation.prices import step_ms
from simlab.simulation.replaying.binding import CompiledLoop, Outcome, inner, interpreted_hooks, loop_scope
from simlab.simulation.replaying.loop import BIASED, DONE, SPARE_SHAPE, Cursor, Offer, Rule, first_cursor
from simlab.simulation.replaying.replayer import Replayer
from simlab.simulation.serving.server import Server, account, admit

begin: Any = None  # The first three hooks come from `replaying.loop`.
propose: Any = None
settle: Any = None
keep: Any = None
recall: Any = None
show_batch: Any = None  # It sets the draft's batch sizes, and its costs at that size.
share_budget: Any = None
SHARES = False

_SCALAR_COSTS = tuple(name for name in COST_FIELDS if name != "round_ms")  # A row of costs has these, then `round_ms`.
_BATCH_ID = "(the batch)"  # The policy that shares the budget gets this in place of a request's id.


class Slots(NamedTuple):
    """The state of each slot's request."""

    held: Any  # This is what `keep` saves.
    cursors: np.ndarray
    offers: np.ndarray
    spares: np.ndarray
    log: np.ndarray  # This holds each slot's last round.
    confidences: np.ndarray  # For a shared budget, this has the current and the last draft's, as [slots, 2, tokens].
    known: np.ndarray  # This says how many of those confidences there are, as [slots, 2].


@jitable(_nrt=False)
def _cursor(rows: np.ndarray, at: int) -> Cursor:
    row = rows[at]
    return Cursor(int(row[0]), int(row[1]), int(row[2]), int(row[3]), int(row[4]), int(row[5]))


@jitable(_nrt=False)
def _offer(rows: np.ndarray, at: int) -> Offer:
    row = rows[at]
    return Offer(int(row[0]), int(row[1]), int(row[2]), int(row[3]), int(row[4]), int(row[5]), int(row[6]))


@jitable(_nrt=False)
def _store(rows: np.ndarray, at: int, values: Any) -> None:
    for column in range(len(values)):
        rows[at, column] = values[column]


@jitable
def _batch(server: Server, slots: Slots, table: DraftTable, confidence: np.ndarray) -> Batch:
    """Return the step's drafts. `confidence` is empty for a policy that does not read it."""
    state, count = server.state[0], int(server.state[0]["ready"])
    lengths = np.zeros(count, np.int64)
    last_lengths, last_accepted = np.zeros(count, np.int64), np.zeros(count, np.int64)
    widest = passes = contexts = total = 0
    for place in range(count):
        slot = server.order[place]
        cursor, offer = _cursor(slots.cursors, slot), _offer(slots.offers, slot)
        lengths[place], total = offer.depth, total + offer.depth
        passes = max(passes, offer.passes)
        contexts += server.prompt_tokens[server.request[slot]] + cursor.start
        slots.known[slot, 1] = slots.known[slot, 0] if place < state["fresh"] else 0
        if place < state["fresh"]:
            last_lengths[place], last_accepted[place] = slots.log[slot, DRAFTED], slots.log[slot, ACCEPTED]
        for depth in range(slots.known[slot, 1]):
            slots.confidences[slot, 1, depth] = slots.confidences[slot, 0, depth]
        entry = table.entries[cursor.base + cursor.start]
        slots.known[slot, 0] = min(offer.depth, entry[KNOWN]) if len(confidence) else 0
        for depth in range(slots.known[slot, 0]):
            index = token_index(entry[FIRST], entry[SPLIT], entry[SECOND], depth)
            slots.confidences[slot, 0, depth] = confidence[index]
        widest = max(widest, offer.depth, slots.known[slot, 1])
    shown = np.ones((2, count, widest))
    for place in range(count):
        for age in range(2):
            for depth in range(slots.known[server.order[place], age]):
                shown[age, place, depth] = slots.confidences[server.order[place], age, depth]
    by_budget_ms, weights = np.empty(total + 1), server.pricing.weights[count]
    for verified in range(total + 1):
        rounds_ms = step_ms(weights, verified / count, passes, contexts / count, 0, 0)
        by_budget_ms[verified] = state["prefill_ms"] + rounds_ms
    return Batch(lengths, shown[0], last_lengths, last_accepted, shown[1], by_budget_ms)


@jitable
def _cut(server: Server, slots: Slots, lengths: np.ndarray, biases: bool) -> None:
    """Shorten each slot's draft to its share of the budget."""
    for place in range(len(lengths)):
        offer, length = _offer(slots.offers, server.order[place]), lengths[place]
        if length < offer.depth:
            status = BIASED if biases else offer.status
            cut = Offer(length, min(offer.least_depth, length), offer.passes, 0, offer.saved, status, offer.wanted)
            _store(slots.offers, server.order[place], cut)


def serve(
    settings: Any,
    draft: Any,
    table: DraftTable,
    signals: Any,
    rule: Rule,
    server: Server,
    slots: Slots,
    folds: np.ndarray,
    costs: np.ndarray,
    confidence: np.ndarray,
) -> tuple[int, int, int]:
    """Serve each request under the setting of its fold. Return what `replaying.loop.run` does."""
    state = server.state[0]
    while admit(server):
        count = int(state["ready"])
        for place in range(count):
            slot = server.order[place]
            request = int(server.picks[server.request[slot]])
            if not server.emitted[slot]:
                cursor = first_cursor(table, request)
                policy = begin(settings[folds[request]], draft, request, cursor)
                _store(slots.cursors, slot, cursor)
                server.row[slot] = slot
            else:
                cursor = _cursor(slots.cursors, slot)
                policy = recall(settings[folds[request]], draft, slots.held, slot)
            show_batch(draft, costs, count, int(state["last_scheduled"]), place)
            offer = propose(policy, draft, table, signals, rule, cursor)
            if offer.status != DONE:
                return offer.status, request, offer.wanted
            _store(slots.offers, slot, offer)
            keep(policy, draft, slots.held, slot)
        if SHARES and count:
            lengths = share_budget(settings, _batch(server, slots, table, confidence))
            _cut(server, slots, lengths, rule.drop_biases)
        for place in range(count):
            slot = server.order[place]
            request = int(server.picks[server.request[slot]])
            policy = recall(settings[folds[request]], draft, slots.held, slot)
            cursor, offer = _cursor(slots.cursors, slot), _offer(slots.offers, slot)
            cursor, status = settle(policy, draft, table, rule, cursor, offer, slots.spares[slot], slots.log, slot)
            if status != DONE:
                return status, request, offer.wanted
            _store(slots.cursors, slot, cursor)
            keep(policy, draft, slots.held, slot)
        account(server, slots.log)
    return DONE, -1, 0


def _bound_serve(behaviour: Traits, hooks: dict[str, Any], step_hooks: dict[str, Any], tag: str, wrap: Callable) -> Any:
    """Return a copy of `serve` whose globals hold this policy's round and these `step_hooks`."""
    rounds = loop_scope(behaviour, hooks, tag, wrap)
    scope = globals() | {name: rounds[name] for name in ("begin", "propose", "settle")} | step_hooks
    return renamed(serve, f"serve_{tag}", scope | {"SHARES": behaviour.shares_budget})


def _new_slots(held: Any, count: int) -> Slots:
    """Return empty slots. They take memory only as they are used."""
    return Slots(
        held=held,
        cursors=np.zeros((count, len(Cursor._fields)), np.int64),
        offers=np.zeros((count, len(Offer._fields)), np.int64),
        spares=np.empty((count, *SPARE_SHAPE), np.int32),
        log=np.zeros((count, LOG_COLUMNS), np.int32),
        confidences=np.empty((count, 2, ENDLESS)),
        known=np.zeros((count, 2), np.int64),
    )


class _CompiledServerLoop(CompiledLoop):
    """The loop over steps, compiled for one policy class. A slot's part of the records is held as a row of floats."""

    def _swapping(self, behaviour: Traits) -> dict[str, list[str]]:
        """Return the source of `keep`, `recall` and `show_batch`, for `functions_from`."""
        swapped = [
            name for name, field in self._fields.items() if field.role != "memory" and field.type in (int, float)
        ]
        self._buffers = [name for name in swapped if self._fields[name].role == "buffer"]
        places = [f"policy.{name}" for name in (BUFFER_ROOM, *swapped) if name not in self._buffers]
        for name in self._draft_type.names or ():
            if name in (*ROUND_FIELDS, "token", *behaviour.signals):
                shape = self._draft_type[name].shape
                places += [f"draft.{name}[{item}]" for item in range(shape[0])] if shape else [f"draft.{name}"]
        self._scalars = len(places)
        pairs = [("", place, f"held[slot, {column}]") for column, place in enumerate(places)]
        for index, name in enumerate(self._buffers):
            column = f"{len(places) + index} + item * {len(self._buffers)}"
            loop_head = f"for item in range(policy.{BUFFER_ROOM}): "
            pairs.append((loop_head, f"policy.{name}[item]", f"held[slot, {column}]"))
        shown = ["if place or (draft.batch_size, draft.last_batch_size) == (count, last): return"]
        if behaviour.asks_costs:
            shown += [f"draft.{name} = costs[count, {column}]" for column, name in enumerate(_SCALAR_COSTS)]
            shown += [f"for n in range({ENDLESS + 1}): draft.round_ms[n] = costs[count, {len(_SCALAR_COSTS)} + n]"]
        shown.append("draft.batch_size, draft.last_batch_size = count, last")
        return {
            "keep(policy, draft, held, slot)": [f"{loop_head}{cell} = {place}" for loop_head, place, cell in pairs],
            "recall(setting, draft, held, slot)": [
                "policy = setting[1]",
                *(f"{loop_head}{place} = {cell}" for loop_head, place, cell in pairs),
                "return policy",
            ],
            "show_batch(draft, costs, count, last, place)": shown,
        }

    def _entry(self, policy: Policy, hooks: dict[str, Any], tag: str) -> Any:
        behaviour = traits(policy)
        swapping = functions_from(self._swapping(behaviour), {})
        step_hooks = {name: inner(renamed(function, f"{name}_{tag}")) for name, function in swapping.items()}
        if behaviour.shares_budget:
            scope = {"hook": njit(renamed(type(policy).share_budget, f"hook_{tag}"))}
            functions_from({"share_budget(settings, batch)": ["return hook(settings[0, 1], batch)"]}, scope)
            step_hooks["share_budget"] = njit(renamed(scope["share_budget"], f"share_budget_{tag}"))
        return _bound_serve(behaviour, hooks, step_hooks, tag, inner)

    def serve(self, policies: list[Policy], sampled: bool, arguments: tuple[Any, ...], *rest: Any) -> Outcome:
        """Run `serve` compiled. `arguments` are the table, the signals, the rule and the server."""
        settings, draft = np.zeros((len(policies), 2), self._setting_type), np.zeros(1, self._draft_type)
        for setting, policy in zip(settings, policies):
            self._fill(setting, policy, {})
        draft["sampled"] = sampled
        server: Server = arguments[-1]
        columns = self._scalars + len(self._buffers) * (int(server.tokens.max()) + ENDLESS)
        slots = _new_slots(np.zeros((len(server.order), columns)), len(server.order))
        return self._call(settings, draft[0], *arguments, slots, *rest)


def _serve_interpreted(
    policies: list[Policy], replayer: Replayer, costs: list[Costs], arguments: tuple[Any, ...], folds: Any
) -> Outcome:
    behaviour, drafter, seed, ids = traits(policies[0]), replayer.drafter, replayer.options.seed, replayer.row_group.ids
    step_fields: dict[str, Any] = {}  # The draft shows these attributes of the current step.
    batch_state: list[Any] = []  # Its one item is the suspended state of the policy that shares the budget.
    # In place of a confidence, the batch is given each token's negated place, by which any signal is then looked up.
    read = {name: replayer.signal(name) for name in behaviour.signals if behaviour.shares_budget}
    by_token = {name: each.reshape(-1, size) if size else each for name, (each, size) in read.items() if size >= 0}
    places = -np.arange(max(map(len, by_token.values()), default=0), dtype=float)

    def keep(runner: Runner, draft: Any, held: list[Any], slot: int) -> None:
        held[slot] = runner.suspend()

    def show_batch(draft: Any, _: Any, count: int, last: int, place: int) -> None:
        if not place and behaviour.sees_batch:
            step_fields.update(batch_size=count, last_batch_size=last)
        if not place and behaviour.asks_costs:
            step_fields.update({name: getattr(costs[count], name) for name in COST_FIELDS})
        for name, value in step_fields.items():
            setattr(draft, name, value)

    def share_budget(runners: list[Runner], batch: Batch) -> np.ndarray:
        runner = runners[0].resume(batch_state[0])
        signals = {}
        for age, marks in (("", batch.confidence), ("last_", batch.last_confidence)):
            for name, values in by_token.items():
                signals[age + name] = shown = values[-marks.astype(int).clip(None, 0)]
                shown[marks > 0] = CERTAIN.get(name, np.nan)
        lengths = runner.share_budget(batch, signals)
        batch_state[0] = runner.suspend()
        return lengths

    step_hooks = {"keep": keep, "show_batch": show_batch, "share_budget": share_budget}
    step_hooks["recall"] = lambda runner, draft, held, slot: runner.resume(held[slot])
    with contextlib.ExitStack() as stack:
        each = (running(policy, seed, drafter.signals, drafter.traits.sampled, None, {}, True) for policy in policies)
        runners = [stack.enter_context(context) for context in each]
        for runner in runners:
            runner.draft = runners[0].draft
        hooks = interpreted_hooks(behaviour, ids, {name: replayer.signal(name)[1] for name in behaviour.signals})
        run = _bound_serve(behaviour, hooks, step_hooks, "interpreted", lambda function: function)
        count = len(arguments[-1].order)
        with runners[0].blamed():
            batch_state.append(runners[0].begin(_BATCH_ID).suspend())
            return run(runners, runners[0].draft, *arguments, _new_slots([None] * count, count), folds, None, places)


def serve_stepping(
    server: Server, policies: list[Policy], folds: np.ndarray, replayer: Replayer, costs: list[Costs], is_compiled: bool
) -> None:
    """Serve each request under `policies[folds[request]]`. The policies start with empty memories.

    `costs` are by batch size, for a policy that asks for them. A user's policy may raise `Retrace`.
    """
    policy, behaviour = policies[0], traits(policies[0])
    rule = replayer.rule(policy, replayer.table, costs[1] if costs else None)
    # A shared budget lets one draft bear on other requests.
    rule = rule._replace(learns=rule.learns or behaviour.shares_budget)
    signals = replayer.signal_values(behaviour.signals)
    arguments = (replayer.table, signals, rule, server)
    if not is_compiled:
        outcome = _serve_interpreted(policies, replayer, costs, arguments, folds)
    else:
        confidence = replayer.signal("confidence")[0] if "confidence" in behaviour.signals else np.zeros(0)
        rows = [np.concatenate([[getattr(cost, name) for name in _SCALAR_COSTS], cost.round_ms]) for cost in costs]
        compiled = _CompiledServerLoop.of(policy, {name: replayer.signal(name)[1] for name in behaviour.signals})
        by_size = np.array(rows or [np.zeros(1)])
        outcome = compiled.serve(policies, replayer.drafter.traits.sampled, arguments, folds, by_size, confidence)
    if outcome[0] != DONE:
        replayer.refuse(policy, *outcome)
