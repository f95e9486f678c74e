"""The tokens of each round, as ids and as text: what the drafter proposed, and what the target emitted."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from simlab.core.compiling import njit
from simlab.core.errors import public
from simlab.drafters.table import FIRST, KNOWN, SECOND, SPLIT, DraftTable, reusable_from, token_index
from simlab.drafters.trees import drafter_under
from simlab.hardware.profile import ProfileLike, optional_profile
from simlab.policies import Setting
from simlab.policies.specs import PolicyLike, parse_policy
from simlab.policies.traits import is_replayed, observed, role_of
from simlab.simulation.counts import ACCEPTED, BEFORE_REUSE, DRAFTED, EMITTED, START, Rounds
from simlab.simulation.named_devices import on_device
from simlab.simulation.options import Options
from simlab.simulation.replaying.stacking import StackedRounds
from simlab.simulation.sweeps.folds import in_folds
from simlab.simulation.sweeps.job import in_replay_order, unpriced_job
from simlab.simulation.sweeps.scoring import Scorer, scorers
from simlab.traces import RowGroup, TraceLike
from simlab.traces.forms.rounds import logged_fields
from simlab.traces.row_group import Ragged, offsets_of

Tokens = list[int | None] | None  # None stands for an id that the trace does not hold, or for a whole list.
_NO_ID = -1
UNKNOWN = "\N{MIDDLE DOT}"  # This stands for a token whose text the trace does not hold.


def kept_rounds(scorer: Scorer, setting: Setting) -> Rounds:
    """Return the setting's rounds, with the drafts that `drafts_of` needs."""
    scorer.replayers(setting)[0].keeps_drafts = True
    return scorer.rounds(setting)


def _unknown(sizes: np.ndarray) -> Ragged:
    return Ragged(np.full(sizes.sum(), _NO_ID, np.int32), offsets_of(sizes))


@njit(cache=True, nogil=True, interprets=True)
def _copy(entries: np.ndarray, tokens: np.ndarray, places: np.ndarray, sizes: np.ndarray, into: np.ndarray) -> None:
    """For each entry of a draft table, copy up to `size` of its known tokens to its place."""
    for row in range(len(entries)):
        first, split, second = entries[row, FIRST], entries[row, SPLIT], entries[row, SECOND]
        for index in range(min(sizes[row], entries[row, KNOWN])):
            into[places[row] + index] = tokens[token_index(first, split, second, index)]


def _contiguous_entries(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return draft table entries for runs of tokens that each lie in one piece."""
    entries = np.zeros((len(firsts), KNOWN + 1), np.int64)
    entries[:, FIRST], entries[:, SPLIT], entries[:, KNOWN] = firsts, sizes, sizes
    return entries


def _from_output(row_group: RowGroup, rounds: Rounds, room: int, filled: int) -> Ragged:
    """Return a list for each round, as long as the log's column `room`. The first `filled` come from the output."""
    output, log, requests = row_group["output"], rounds.log, rounds.requests
    tokens, left = _unknown(log[:, room]), output.sizes[requests] - log[:, START]
    entries = _contiguous_entries(output.offsets[requests] + log[:, START], left)
    _copy(entries, output.values.copy(), tokens.offsets, log[:, filled].copy(), tokens.values)
    return tokens


def _from_log(row_group: RowGroup, rounds: Rounds, key: str, into: Ragged) -> None:
    """Copy the ids that an imported log holds under this key."""
    for row in range(len(row_group)):
        for index, fields in enumerate(logged_fields(row_group, row), rounds.offsets[row]):
            ids = fields.get(key)
            if isinstance(ids, list) and all(isinstance(token, int) and 0 <= token < 2**31 for token in ids):
                tokens = into.row(index)
                tokens[: len(ids)] = ids[: len(tokens)]


def _sources(scorer: Scorer, setting: Setting, rounds: Rounds) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield, for each drafter, the rounds that it drafted, their entries, and the tokens that those point into."""
    log, requests = rounds.log, rounds.requests

    def entries(table: DraftTable, rows: np.ndarray) -> np.ndarray:
        return table.entries[table.offsets[requests[rows]] + log[rows, START]].astype(np.int64)

    if not isinstance(rounds, StackedRounds):
        table, rows = scorer.replayers(setting)[0].table, np.arange(len(log))
        yield rows, entries(table, rows), table.tokens
        return
    state = rounds.state
    places = offsets_of(log[:, DRAFTED] * state.is_asked[rounds.winners])
    for member, table in enumerate(state.tables):
        rows = np.flatnonzero(rounds.winners == member)
        if state.is_asked[member]:
            yield rows, _contiguous_entries(places[rows], entries(table, rows)[:, KNOWN]), state.kept
        else:
            yield rows, entries(table, rows), table.tokens


def _append_tails(log: np.ndarray, drafts: Ragged) -> None:
    """Complete the drafts that went on with the tail of the draft before them."""
    for row in np.flatnonzero(log[:, DRAFTED] > log[:, BEFORE_REUSE]).tolist():
        draft, fresh = drafts.row(row), log[row, BEFORE_REUSE]
        tail = drafts.row(row - 1)[log[row - 1, ACCEPTED] + 1 :].tolist()
        draft[fresh:] = tail[reusable_from(draft.tolist(), fresh, tail, len(tail)) :][: len(draft) - fresh]


def drafts_of(scorer: Scorer, setting: Setting, rounds: Rounds) -> Ragged:
    """Return the tokens that the target verified in each of the `kept_rounds`.

    A trace holds only the accepted tokens of a tree. For a log, the row group needs its column `extra`.
    """
    log, drafter = rounds.log, drafter_under(scorer.job.drafter, setting)
    if drafter.traits.is_log and is_replayed(setting):
        return _unknown(log[:, DRAFTED])  # These rounds are a draw of an estimate, and never ran.
    drafts = _from_output(scorer.row_group, rounds, DRAFTED, ACCEPTED)
    if drafter.traits.is_log:
        _from_log(scorer.row_group, rounds, "draft", drafts)
    elif drafter.traits.has_tokens and not scorer.job.fit:
        for rows, entries, tokens in _sources(scorer, setting, rounds):
            if len(tokens):
                _copy(entries, tokens, drafts.offsets[rows], log[rows, DRAFTED], drafts.values)
        if log.shape[1] > BEFORE_REUSE:
            _append_tails(log, drafts)
    return drafts


def targets_of(scorer: Scorer, setting: Setting, rounds: Rounds) -> Ragged:
    """Return the tokens that each round emitted: those accepted, and then the one from the target."""
    targets = _from_output(scorer.row_group, rounds, EMITTED, EMITTED)
    if not is_replayed(setting):
        _from_log(scorer.row_group, rounds, "target", targets)
    return targets


def as_lists(tokens: Ragged, low: int = 0, high: int | None = None) -> list[Tokens]:
    """Return the token lists of the rounds from `low` up to `high`."""
    edges = tokens.offsets[low : None if high is None else high + 1]
    values, edges = tokens.values[edges[0] : edges[-1]], edges - edges[0]
    ids: list[Any] = np.where(values == _NO_ID, None, values).tolist()  # type: ignore[call-overload]
    known, places = Ragged(values != _NO_ID, edges).sums().tolist(), edges.tolist()
    return [ids[first:end] if some or first == end else None for first, end, some in zip(places, places[1:], known)]


class Span(NamedTuple):
    """A piece of a request's text.

    `corrected` is the target's token in place of a rejected one, and `bonus` is its token after a wholly accepted
    draft.
    """

    kind: Literal["accepted", "rejected", "corrected", "bonus"]
    text: str


def spans_of(pieces: list[str], rounds: Iterable[tuple[int, int, list[str]]]) -> list[Span]:
    """Return the spans, from each output token's text and each round's start, accepted count and rejected tokens."""
    spans = []
    for start, accepted, rejected in rounds:
        end = start + accepted
        spans += [Span("accepted", "".join(pieces[start:end])), Span("rejected", "".join(rejected))]
        spans.append(Span("corrected" if rejected else "bonus", "".join(pieces[end : end + 1])))
    return [span for span in spans if span.text]


def row_group_spans(
    scorer: Scorer, policy: Setting, rows: Iterable[int], most_rounds: int | None = None
) -> list[list[Span]]:
    """Return the spans of these requests, up to `most_rounds` of each. The row group needs its column `text`."""
    row_group, names, rounds = scorer.row_group, scorer.row_group.header.token_text, kept_rounds(scorer, policy)
    drafts, is_tree = drafts_of(scorer, policy, rounds), role_of(policy) == "tree"

    def text(token: int | None) -> str:
        return UNKNOWN if token is None else names.get(token, f"[{token}]")

    def rejected(draft: Tokens, accepted: int, drafted: int) -> list[str]:
        if is_tree:  # A tree's other nodes do not spell a single text.
            return [""] * (drafted - accepted)
        return [text(draft[index] if draft else None) for index in range(accepted, drafted)]

    spans, sizes = [], row_group.tokens
    for row in rows:
        pieces = row_group.table["text"][row].as_py() or [text(token) for token in row_group["output"].row(row)]
        low, high = rounds.offsets[row : row + 2]
        high = min(high, low + (most_rounds or high))
        log = rounds.log[low:high, [START, ACCEPTED, DRAFTED]].tolist()
        marks = [
            (start, accepted, rejected(draft, accepted, drafted))
            for (start, accepted, drafted), draft in zip(log, as_lists(drafts, low, high))
        ]
        spans.append(spans_of(pieces + [UNKNOWN] * (sizes[row] - len(pieces)), marks))
    return spans


@public
def trajectory(
    trace: TraceLike,
    policy: PolicyLike,
    request: str | None = None,
    hardware: ProfileLike | None = None,
    *,
    draft_ms: float | None = None,
    target_ms: float | None = None,
    **options: Any,
) -> list[Span]:
    """Return the spans of the request with this id, or of the first. `hardware` is for a policy that reads costs."""
    given, settled = parse_policy(policy), Options(**options)
    opened = in_replay_order(trace, settled)
    profile = optional_profile(on_device(hardware, opened.header), draft_ms, target_ms)
    index, row = (0, 0) if request is None else opened.find(str(request))

    def spans(setting: Setting) -> list[Span]:
        job = unpriced_job(opened, setting, profile, settled).prepare(opened, [setting])
        first = 0 if job.in_order(setting) else index
        walk = scorers(job, map(opened.row_group, range(first, index + 1)), first)
        for _ in range(first, index):
            next(walk).rounds(setting)
        return row_group_spans(next(walk), setting, [row])[0]

    return observed(in_folds([given], opened, settled)[0], spans)
