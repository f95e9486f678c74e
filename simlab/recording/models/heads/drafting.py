"""Runs a head on one request: keeps the target's hidden states, catches up with them, and then drafts."""

from dataclasses import dataclass, field
from typing import Any

import torch

from simlab.recording.models.caches import new_cache
from simlab.recording.models.heads.base import ChainHead, Head, OnePassHead, Visibility
from simlab.recording.models.session import PREFILL_TOKENS, Session


class _TapBuffer:
    """A session's watcher, which holds the tapped states that the head has not read yet.

    It is a separate object because a reference cycle would keep the session's cache alive until garbage collection.
    """

    def __init__(self, head: Head) -> None:
        self._taps, self._device = head.taps, head.device
        self.first = 0  # `states` begins at this position.
        self.states: torch.Tensor | None = None

    def __call__(self, start: int, hidden_states: tuple[torch.Tensor, ...]) -> None:
        # A pass may begin before `first`, when a recurrent target goes back to a saved state.
        kept = start - self.first
        new = torch.cat([hidden_states[tap][:, max(-kept, 0) :].to(self._device) for tap in self._taps], -1)
        self.states = new if self.states is None or kept <= 0 else torch.cat([self.states[:, :kept], new], 1)


class TappedSession(Session):
    """A session on the head's target that keeps the hidden states of the tapped layers only."""

    def __init__(self, head: Head) -> None:
        self._unread = _TapBuffer(head)
        super().__init__(head.target, self._unread)
        self.watch_inputs = {"output_hidden_states": list(head.taps)}
        if not head.taps_normed:
            self.watch_inputs["tie_last_hidden_states"] = False

    def take(self, start: int, sequence: list[int]) -> torch.Tensor:
        """Return the states [1, tokens, taps x hidden] of sequence[start:]. The last call must have ended at `start`.

        The target runs only if it has not already seen those tokens.
        """
        if self._held[start : len(sequence)] != sequence[start:]:
            self.logits(sequence)
        unread, count = self._unread, len(sequence) - start
        assert unread.states is not None and start == unread.first
        states, unread.states, unread.first = unread.states[:, :count], unread.states[:, count:], len(sequence)
        return states


@dataclass
class Rows:
    """Drafts of equal length that advance together, one in each row."""

    logits: torch.Tensor  # These [rows, the head's vocabulary] logits are for each draft's next token.
    hidden: torch.Tensor  # The logits were made from these outputs of the head's layers.
    signals: dict[str, torch.Tensor] = field(default_factory=dict)  # Each extra signal of that token is [rows].
    last: bool = False  # This is true if the head can draft no further than that token.
    carried: Any = None  # The session needs this state to continue the drafts.


class HeadSession:
    """One request on a head: `read` a sequence, `begin` drafts from its last positions, and `grow` them by a token.

    `target` is the target's session. A live decoder verifies on it, so that the head finds its states ready.
    """

    def __init__(self, head: Head, target: TappedSession | None = None) -> None:
        self.head, self.target = head.load(), target or TappedSession(head)
        self.passes = 0  # Each `begin` (with its catch-up) counts one, and so does each `grow` of a chain head.
        self._cache = new_cache()
        self._length = 0  # The cache's first rows are for this many positions read, and any others are drafted.
        self._key_positions = self._range(0, 0)

    def _range(self, low: int, high: int) -> torch.Tensor:
        return torch.arange(low, high, device=self.head.device)

    def _view(self, positions: torch.Tensor, seen: torch.Tensor) -> Visibility:
        assert self.head.dtype
        return Visibility(positions[None], seen, self._key_positions, self._cache, self.target.cache, self.head.dtype)

    def _forget_drafts(self) -> None:
        for layer in self._cache.layers:
            if drafted := max(layer.get_seq_length() - self._length, 0):
                layer.crop(-drafted)
        self._key_positions = self._key_positions[: self._length]

    def forget(self, length: int) -> None:
        """Roll back to having read `length` positions."""
        self._length = length
        self._forget_drafts()

    def read(self, sequence: list[int], keep: int = 1) -> None:
        """Catch up with `sequence`, which extends the one read before. Its last token is the newest anchor.

        Drafts can then begin after each of its last `keep` tokens, which must be new and not the very first.
        """
        self._forget_drafts()
        end = len(sequence) - 1
        while (low := self._length) < end:
            self._length = end if end - keep - low < PREFILL_TOKENS else low + PREFILL_TOKENS
            self._key_positions = self._range(0, self._length)
            tokens = torch.tensor(sequence[low + 1 : self._length + 1], device=self.head.device)
            states = self.target.take(low, sequence[: self._length]).to(self.head.dtype)
            self._add(tokens, states, keep if self._length == end else 0)

    def _context_view(self, count: int) -> Visibility:
        """Return the view of the last `count` positions that were read."""
        positions = self._key_positions[self._length - count :]
        return self._view(positions, self._key_positions <= positions[:, None])

    def _add(self, tokens: torch.Tensor, states: torch.Tensor, keep: int) -> None:
        raise NotImplementedError

    def begin(self, which: slice = slice(None), width: int | None = None) -> Rows:
        """Start a draft from each position that `read` kept, or from `which` of them. Earlier drafts end here.

        `width` applies to a one-pass head, and defaults to the checkpoint's width.
        """
        raise NotImplementedError

    def grow(self, rows: Rows, tokens: torch.Tensor, parents: torch.Tensor | None = None) -> Rows:
        """Return new rows, where row i is the draft rows[parents[i]] followed by tokens[i], a target's id.

        Without `parents`, every row continues. A parent that is named twice forks, and one that is left out ends.
        """
        raise NotImplementedError


class _ChainSession(HeadSession):
    head: ChainHead

    def _add(self, tokens: torch.Tensor, states: torch.Tensor, keep: int) -> None:
        if count := len(tokens) if self.head.has_cache else keep:
            view = self._context_view(count)
            outputs, features = self.head(tokens[None, -count:], self.head.feature(states[:, -count:]), view)
            self._kept = [part[count - keep :] for part in (outputs[0], features[0], view.positions[0], view.seen)]

    def begin(self, which: slice = slice(None), width: int | None = None) -> Rows:
        self._forget_drafts()
        self.passes += 1
        outputs, *carried = (part[which] for part in self._kept)
        return Rows(self.head.logits(outputs), outputs, carried=carried)

    def grow(self, rows: Rows, tokens: torch.Tensor, parents: torch.Tensor | None = None) -> Rows:
        features, positions, seen = rows.carried if parents is None else (part[parents] for part in rows.carried)
        if self.head.has_cache:  # A row sees what its parent saw, and itself.
            positions = positions + 1
            others = seen.new_zeros(len(seen), len(self._key_positions) - seen.shape[1])
            seen = torch.cat([seen, others, torch.eye(len(seen), dtype=torch.bool, device=seen.device)], 1)
            self._key_positions = torch.cat([self._key_positions, positions])
        outputs, features = self.head(tokens[None], features[None], self._view(positions, seen))
        self.passes += 1
        return Rows(self.head.logits(outputs[0]), outputs[0], carried=[features[0], positions, seen])


class _OnePassSession(HeadSession):
    head: OnePassHead

    def _add(self, tokens: torch.Tensor, states: torch.Tensor, keep: int) -> None:
        self.head.remember(states, self._context_view(len(tokens)))
        self._anchors = tokens[len(tokens) - keep :]

    def begin(self, which: slice = slice(None), width: int | None = None) -> Rows:
        self._forget_drafts()
        head, anchors, width = self.head, self._anchors[which], width or self.head.width
        firsts = self._range(self._length + 1 - len(self._anchors), self._length + 1)[which]
        positions = (firsts[:, None] + self._range(0, width)).flatten()
        blocks = self._range(0, len(anchors))
        owners = blocks.repeat_interleave(width)
        seen = torch.cat([self._key_positions < firsts[owners, None], owners == owners[:, None]], 1)
        self._key_positions = torch.cat([self._key_positions, positions])
        tokens = torch.nn.functional.pad(anchors[:, None], (0, width - 1), value=head.mask_token)
        outputs = head(tokens, self._view(positions, seen))
        self._outputs = outputs[:, 0 if head.from_anchor else 1 :]
        self._logits = head.logits(self._outputs)
        self.passes += 1
        return self._rows_at(0, blocks, anchors, head.first_carried(outputs[:, 0], anchors))

    def _rows_at(self, place: int, blocks: torch.Tensor, previous: torch.Tensor, carried: torch.Tensor | None) -> Rows:
        logits, outputs = self._logits[blocks, place], self._outputs[blocks, place]
        logits, signals, carried = self.head.refine(logits, outputs, previous, carried)
        return Rows(logits, outputs, signals, place + 1 == self._logits.shape[1], (place, blocks, carried))

    def grow(self, rows: Rows, tokens: torch.Tensor, parents: torch.Tensor | None = None) -> Rows:
        place, blocks, carried = rows.carried
        if parents is not None:
            blocks, carried = blocks[parents], None if carried is None else carried[parents]
        return self._rows_at(place + 1, blocks, tokens, carried)


def head_session(head: Head, target: TappedSession | None = None) -> HeadSession:
    return (_OnePassSession if isinstance(head, OnePassHead) else _ChainSession)(head, target)
