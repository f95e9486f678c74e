"""What-if replay of a per-round log, by imputing what the log does not show.

An autoregressive drafter is right or wrong at an output position whatever round reaches it. A log shows which at every
position but those where the target added a token after a fully accepted draft. A hidden Markov model of easy and hard
stretches is fitted to the observed positions, and the rest are drawn from it, given their neighbours. Each of the DRAWS
uses a fit to a resample of the data, so that their spread includes the error of the fit.

Every drafter is treated as a draft model, with these differences. A head is right less often the further it drafts, so
its range is only a guide: it is 3% wider on each side, and its low end accepts nothing past the log's longest draft. A
what-if on a one-pass head cuts the logged block, and pays for one pass. With n-grams, a step that had no draft has none
under any policy. For any drafter but a draft model, the 95% interval may be too narrow.
"""

from typing import NamedTuple

import numpy as np

from simlab.core.compiling import njit
from simlab.core.errors import Unanswerable
from simlab.drafters.imported import HEAD_BIAS
from simlab.drafters.methods import drafts_of
from simlab.drafters.table import CLOSED, ENDLESS, FIRST, KNOWN, MATCHED, NOTHING, new_table, spine_entries
from simlab.simulation.counts import ACCEPTED, DRAFTED, EMITTED, START
from simlab.simulation.replaying.replayer import Replayer, logged_rounds
from simlab.traces import Header, RowGroup, Trace
from simlab.traces.forms.rounds import logged_fields
from simlab.traces.row_group import offsets_of

DRAWS = 32
WRONG, RIGHT, UNSEEN = 0, 1, 2
_FIT_TOKENS = 100_000  # The fit reads about this many tokens, spread over the trace.
_PIECE_TOKENS = 128  # The fit resamples pieces of requests that have at most this length.
_STATES = 3


class LogModel(NamedTuple):
    transitions: np.ndarray  # Its shape is [draws, states, states].
    right_rates: np.ndarray  # This is the probability of a right token, as [draws, states].
    pass_share: float  # The drafter runs this many passes for each drafted token.


def _outcomes(row_group: RowGroup) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return WRONG, RIGHT or UNSEEN for each logged token, and the position at which each round ends.

    A log may count tokens after an EOS or past the budget. So a mask of the other tokens follows, and then each
    request's number of them.
    """
    log, sizes = logged_rounds(row_group).log, row_group.tokens
    offsets = offsets_of(sizes)
    ends = np.repeat(offsets[:-1], row_group["round_tokens"].sizes) + log[:, START] + log[:, ACCEPTED]
    ends[log[:, EMITTED] <= log[:, ACCEPTED]] = -1  # A round that was cut short has no token of the target's.
    outcomes = np.full(offsets[-1], RIGHT, np.int8)
    outcomes[ends[ends >= 0]] = np.where(log[:, ACCEPTED] < log[:, DRAFTED], WRONG, UNSEEN)[ends >= 0]
    if drafts_of(row_group.header.method) == "copy":
        outcomes[ends[log[:, DRAFTED] == 0]] = WRONG  # The drafter found no match, whatever the policy.
    kept = np.minimum(sizes, row_group.header.max_new_tokens or sizes).astype(np.int64)
    for row in np.flatnonzero(row_group["output"].sizes == sizes).tolist() if row_group.header.eos else ():
        stops = np.flatnonzero(np.isin(row_group["output"].row(row), row_group.header.eos))
        kept[row] = min([kept[row], *(stops[:1] + 1)])
    return outcomes, ends, np.arange(offsets[-1]) < np.repeat(offsets[:-1] + kept, sizes), kept


@njit(cache=True, nogil=True)
def _backward(outcomes: np.ndarray, transitions: np.ndarray, emissions: np.ndarray) -> np.ndarray:
    """Return backward[t, s]: the likelihood of outcomes[t:] from state s at t, up to a factor for each t."""
    backward = np.empty((len(outcomes), _STATES))
    for t in range(len(outcomes) - 1, -1, -1):
        total = 0.0
        for s in range(_STATES):
            later = 1.0 if t + 1 == len(outcomes) else 0.0
            for u in range(_STATES if t + 1 < len(outcomes) else 0):
                later += transitions[s, u] * backward[t + 1, u]
            backward[t, s] = emissions[outcomes[t], s] * later
            total += backward[t, s]
        for s in range(_STATES):
            backward[t, s] /= total
    return backward


@njit(cache=True, nogil=True)
def _expected(
    outcomes: np.ndarray, edges: np.ndarray, weights: np.ndarray, transitions: np.ndarray, emissions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run one expectation step. Return weighted counts of transitions [from, to] and of outcomes [outcome, state]."""
    moved, seen = np.zeros((_STATES, _STATES)), np.zeros((3, _STATES))
    now, joint = np.empty(_STATES), np.empty((_STATES, _STATES))
    for piece in range(len(edges) - 1):
        part = outcomes[edges[piece] : edges[piece + 1]]
        backward = _backward(part, transitions, emissions)
        now[:] = 1 / _STATES
        for t in range(len(part)):
            for s in range(_STATES):
                total = 0.0
                for u in range(_STATES):
                    joint[s, u] = transitions[s, u] * backward[t, u]
                    total += joint[s, u]
                for u in range(_STATES):
                    joint[s, u] *= now[s] / total
            for u in range(_STATES):
                now[u] = 0.0
                for s in range(_STATES):
                    now[u] += joint[s, u]
                    moved[s, u] += weights[piece] * joint[s, u]
                seen[part[t], u] += weights[piece] * now[u]
    return moved, seen


@njit(cache=True, nogil=True)
def _fill(
    outcomes: np.ndarray, edges: np.ndarray, transitions: np.ndarray, emissions: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Return whether each position is right, with the unseen ones drawn given all the observed ones."""
    right = outcomes == RIGHT
    for request in range(len(edges) - 1):
        base = edges[request]
        backward = _backward(outcomes[base : edges[request + 1]], transitions, emissions)
        state = int(uniforms[base, 2] * _STATES)
        for t in range(len(backward)):
            total = 0.0
            for u in range(_STATES):
                total += transitions[state, u] * backward[t, u]
            left, u = uniforms[base + t, 0] * total - transitions[state, 0] * backward[t, 0], 0
            while left > 0 and u + 1 < _STATES:
                u += 1
                left -= transitions[state, u] * backward[t, u]
            state = u
            if outcomes[base + t] == UNSEEN:
                right[base + t] = uniforms[base + t, 1] < emissions[RIGHT, state]
    return right


def _emissions(right_rates: np.ndarray) -> np.ndarray:
    return np.stack([1 - right_rates, right_rates, np.ones(_STATES)])


def fit_log(trace: Trace, seed: int) -> LogModel:
    """Fit the hidden Markov model to a log by expectation-maximisation, once for each of the DRAWS."""
    pieces: list[np.ndarray] = []
    drafted = passes = 0
    chosen = np.unique(np.linspace(0, trace.row_group_count - 1, 8).astype(int))
    for row_group in (trace.row_group(index, trace.form.request_columns) for index in chosen):
        outcomes, _, kept, sizes = _outcomes(row_group)
        group_pieces = [
            row[low : low + _PIECE_TOKENS]
            for row in np.split(outcomes[kept], np.cumsum(sizes)[:-1])
            for low in range(0, len(row), _PIECE_TOKENS)
        ]
        pieces += group_pieces[:: -(-len(outcomes) * len(chosen) // _FIT_TOKENS)]
        drafted += int(row_group["round_drafted"].values.sum())
        passes += int(row_group["round_passes"].values.sum())
    if not drafted:
        raise Unanswerable(f"{trace.source}: speculation inactive: the log drafted no tokens, so it shows no drafter.")
    outcomes, edges = np.concatenate(pieces), offsets_of(np.array([len(piece) for piece in pieces]))

    def improve(transitions: np.ndarray, rates: np.ndarray, weights: np.ndarray, steps: int) -> tuple[np.ndarray, ...]:
        for _ in range(steps):
            moved, seen = _expected(outcomes, edges, weights, transitions, _emissions(rates))
            transitions = (moved + 0.1) / (moved + 0.1).sum(1, keepdims=True)
            rates = (seen[RIGHT] + 0.25) / (seen[RIGHT] + seen[WRONG] + 0.5)
        return transitions, rates

    initial = 0.1 / _STATES + 0.9 * np.eye(_STATES), np.linspace(0.3, 0.95, _STATES)
    transitions, rates = improve(*initial, np.ones(len(pieces)), 40)
    random = np.random.default_rng(seed)
    draws = [improve(transitions, rates, random.exponential(size=len(pieces)), 6) for _ in range(DRAWS)]
    return LogModel(np.array([draw[0] for draw in draws]), np.array([draw[1] for draw in draws]), passes / drafted)


class _Confidences:
    """A log's confidences: by output position where the log shows them, and in order after each wrong token."""

    def __init__(self, row_group: RowGroup, ends: np.ndarray, kept: np.ndarray) -> None:
        spine, firsts = np.full(len(kept), np.nan), np.full(len(kept), -1)
        tails: list[float] = []
        (log, edges, _), offsets = logged_rounds(row_group), offsets_of(row_group.tokens)
        for row in range(len(row_group)):
            for index, fields in enumerate(logged_fields(row_group, row), edges[row]):
                values, at = fields.get("confidence") or [], offsets[row] + log[index, START]
                if not values and log[index, DRAFTED]:
                    raise Unanswerable(
                        f"{row_group.where(row)} lacks the signal 'confidence', which this policy reads."
                    )
                shown = values[: log[index, EMITTED]]
                spine[at : at + len(shown)] = shown
                if ends[index] >= 0 and len(values) > len(shown):
                    firsts[ends[index]] = len(tails)
                    tails += values[len(shown) :]
        self.spine, self.firsts = spine[kept], firsts[kept]
        self.tails = np.array(tails) if tails else np.append(spine[~np.isnan(spine)], 0.0)

    def fill(self, right: np.ndarray, random: "np.random.Generator") -> tuple[np.ndarray, np.ndarray]:
        """Return the values of the spine and then of the branches, and where each position's branch begins in them."""
        spine, unseen = self.spine.copy(), np.isnan(self.spine)
        for outcome in (True, False):
            pool, gaps = spine[~unseen & (right == outcome)], unseen & (right == outcome)
            spine[gaps] = random.choice(pool if len(pool) else self.tails, gaps.sum())
        firsts = np.where(self.firsts >= 0, self.firsts, random.integers(len(self.tails), size=len(spine)))
        return np.concatenate([spine, np.resize(self.tails, len(self.tails) + ENDLESS)]), firsts + len(spine)


def imputed_replayers(
    log: Replayer, fit: LogModel, seed: list[int], confidence: bool, draws: int = DRAWS
) -> list[Replayer]:
    """Return a replayer for each draw of what the log does not show."""
    row_group = log.row_group
    outcomes, ends, kept, sizes = _outcomes(row_group)
    outcomes, offsets, replayers = outcomes[kept], offsets_of(sizes), []
    shown = _Confidences(row_group, ends, kept) if confidence else None
    drafting, unmatched = drafts_of(row_group.header.method), np.zeros(len(kept), bool)
    unmatched[ends[row_group["round_drafted"].values == 0]] = True
    unmatched = unmatched[kept]
    for draw in range(draws):
        random = np.random.default_rng([*seed, draw])
        uniforms = random.random((len(outcomes), 3))
        right = _fill(outcomes, offsets, fit.transitions[draw], _emissions(fit.right_rates[draw]), uniforms)
        values, firsts = shown.fill(right, random) if shown else (np.zeros(0), np.zeros(len(outcomes)))
        entries = spine_entries(NOTHING, right, offsets, firsts, np.where(right, 0, ENDLESS), [])
        # A draft that is right to the end is taken to reach an EOS.
        past_end = entries[:, KNOWN] == entries[:, MATCHED]
        entries[past_end, CLOSED] = 1
        table = new_table(row_group, NOTHING, sizes)._replace(entries=entries)
        if drafting == "copy":
            entries[unmatched, KNOWN], entries[unmatched, CLOSED] = 0, 1
        if drafting == "block":  # The drafter offers its block and no more, in one pass.
            width = row_group.header.get("longest_draft", ENDLESS)
            entries[:, [KNOWN, MATCHED]], entries[:, CLOSED] = np.minimum(entries[:, [KNOWN, MATCHED]], width), 1
            table = table._replace(passes=np.ones(len(outcomes) + ENDLESS, np.int32), pass_rate=0)
        elif fit.pass_share < 0.95:  # The drafter makes several tokens in a pass.
            if shown:
                raise Unanswerable(
                    f"{row_group.where(0)}: a block drafter's log lacks its confidences from other positions."
                )
            entries[:, FIRST] = 0
            curve = np.maximum(np.rint(np.arange(1, ENDLESS + 1) * fit.pass_share), fit.pass_share > 0)
            table = table._replace(passes=curve.astype(np.int32), pass_rate=0)
        signals = {"confidence": (values, 0)} if shown else None
        replayers.append(Replayer(row_group, log.drafter, log.options, log.compiled, table, signals))
    return replayers


def model_error(header: Header, log: np.ndarray, times: np.ndarray | int = 1) -> tuple[float, float]:
    """Return how far below and above a what-if's time the truth may lie, as shares, beyond what the draws show.

    A head is right less often the further it drafts, which the model does not know. So the slow end takes the tokens
    that these rounds accept past the log's longest draft as never accepted. `times` says how often each round ran.
    """
    if drafts_of(header.method) not in ("chain", "block") or not log[:, DRAFTED].any():
        return 0.0, 0.0
    past = np.maximum(log[:, EMITTED] - 1 - header.get("longest_draft", ENDLESS), 0)
    unseen = (past * times).sum() / (log[:, EMITTED] * times).sum()
    return HEAD_BIAS, (1 + HEAD_BIAS) / (1 - unseen) - 1
