"""Records, runs and times a head, which drafts from the target's hidden states."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_DRAFT_TOKENS, check_range
from simlab.core.notes import notify
from simlab.drafters.base import Proposal, Proposer
from simlab.recording.drafters.base import DraftSettings, ModelDrafter, made_up_scores
from simlab.recording.drafters.draft_model import couple
from simlab.recording.models.growers import Grower, HeadGrower
from simlab.recording.models.heads import is_head, open_head
from simlab.recording.models.heads.base import Head, OnePassHead
from simlab.recording.models.heads.drafting import HeadSession, Rows, TappedSession, head_session
from simlab.recording.models.model import Model, batched_layers
from simlab.recording.models.probes import Probe, ProbeKey, ProbeSizes, filler_tokens
from simlab.recording.models.readout import DraftColumns, Readout, TokenScores
from simlab.recording.models.sampling import Sampling, draw
from simlab.recording.models.session import Session
from simlab.recording.plan import Item, Plan, Recorded, Support, SupportOf
from simlab.recording.trees import TreeRecorder, read_starts
from simlab.traces.encode import TARGET_RANK

BLOCK_ROWS = 256  # Up to about this many rows go into one pass of a one-pass head.
_CATCH_UP_TOKENS = 3  # The catch-up is timed for a round that accepted this many tokens.
_TIMED_TOKENS = 4  # A chain head's pass is the mean over a draft this long, as the first also reads the target.


class _ProposalRecorder:
    """One request's proposals at one width, which is None for a chain head."""

    def __init__(
        self, session: HeadSession, readout: Readout, item: Item, plan: Plan, support: Support | None, width: int | None
    ) -> None:
        self.session, self.item, self.plan, self.support, self.width = session, item, plan, support, width
        self.readout, self.ranks = readout, [-1] * len(item.output)  # A position with no draft has no rank.
        more = (*session.head.signals, "passes")
        self.proposals: list[DraftColumns] = [readout.empty_draft() | {name: [] for name in more} for _ in item.output]
        self.random: np.random.Generator = plan.sampling.generator(item.id, 1, width or 0)
        # Each place in a draft has three numbers for every start, so the size of a pass does not change the drafts.
        self.uniforms: list[np.ndarray] = []

    def _sample(self, probs: torch.Tensor, starts: list[int], support: Support) -> torch.Tensor:
        """Sample each draft's next token. A draft that is right so far is coupled to the output; others are free."""
        output, size = self.item.output, len(self.proposals[starts[0]]["draft"])
        if size == len(self.uniforms):
            self.uniforms.append(self.random.random((len(output), 3)))
        uniforms = self.uniforms[size][starts]
        tokens = draw(probs, uniforms[:, 0])
        right = {
            row: at + size
            for row, at in enumerate(starts)
            if at + size < len(output) and self.proposals[at]["draft"] == output[at : at + size]
        }
        if right:
            emitted, known = [output[at] for at in right.values()], [support[at] for at in right.values()]
            tokens[list(right)] = couple(probs[list(right)], emitted, known, uniforms[list(right), 1:])
        return tokens

    def _extend(self, rows: Rows, starts: list[int]) -> torch.Tensor:
        """Add one token to the proposal from each of `starts`, and return those tokens."""
        head, scores = self.session.head, TokenScores(self.readout.logits(rows.logits), rows.hidden)
        probs = self.plan.sampling.draft_distribution(scores.logits)
        if not self.proposals[starts[0]]["draft"]:
            for at, rank in zip(starts, self.readout.ranks(scores, [self.item.output[at] for at in starts])):
                self.ranks[at] = rank
        if self.support is None:
            columns = probs.argmax(-1)
            tokens = head.target_ids(columns)
        else:
            probs = head.over_target_ids(probs)
            columns = tokens = self._sample(probs, starts, self.support)
        described = self.readout.describe(scores, probs, columns)
        described |= {name: values.float().tolist() for name, values in rows.signals.items()}
        for row, proposal in enumerate(self.proposals[at] for at in starts):
            for name, values in described.items():
                proposal[name].append(values[row])
            proposal["passes"].append(1 if self.width else len(proposal["draft"]))
        return tokens

    def _continues(self, start: int) -> bool:
        """Say whether a draft continues. Like an engine's, it runs past an EOS, and up to the budget's last token."""
        return len(self.proposals[start]["draft"]) < min(self.plan.depth, self.plan.max_new_tokens - start)

    def add(self, kept: range) -> None:
        """Record the proposals from the positions that the session has just read."""
        step = max(self.plan.rows(BLOCK_ROWS) // self.width, 1) if self.width else len(kept)
        for low in range(0, len(kept), step):
            which = slice(low, min(low + step, len(kept)))
            rows, starts = self.session.begin(which, self.width), list(kept[which])
            while True:
                tokens = self._extend(rows, starts)
                going = [row for row, start in enumerate(starts) if self._continues(start)]
                if rows.last or not going:
                    break
                parents, starts = torch.tensor(going, device=tokens.device), [starts[row] for row in going]
                rows = self.session.grow(rows, tokens[parents], parents)


class HeadProposer(Proposer):
    def __init__(
        self, session: HeadSession, width: int | None, sampling: Sampling, random: np.random.Generator, readout: Readout
    ) -> None:
        self._session, self._width, self._sampling = session, width, sampling
        self._random, self._readout, self._prompt_tokens = random, readout, 0

    def prefill(self, prompt: list[int]) -> None:
        self._prompt_tokens = len(prompt)
        self._session.read(prompt, keep=0)

    def propose(self, sequence: list[int], wanted: tuple[str, ...]) -> Iterator[Proposal]:
        # The first token is the target's, as the head has no states to read yet.
        if len(sequence) == self._prompt_tokens:
            return
        session, head = self._session, self._session.head
        session.read(sequence)
        rows = session.begin(width=self._width)
        while True:
            self.passes = session.passes
            scores = TokenScores(self._readout.logits(rows.logits), rows.hidden)
            token, signals, probs = self._readout.draft_one(scores, self._sampling, self._random, wanted)
            signals |= {name: float(values) for name, values in rows.signals.items() if name in wanted}
            yield Proposal(int(token), signals, None if probs is None else head.over_target_ids(probs)[0])
            if rows.last:
                return
            rows = session.grow(rows, token)


class _KeptStates(TappedSession):
    """A session that runs the target once, and then returns the same states as often as they are wanted."""

    def __init__(self, head: Head, tokens: list[int]) -> None:
        super().__init__(head)
        self._all = super().take(0, tokens)

    def take(self, start: int, sequence: list[int]) -> torch.Tensor:
        return self._all[:, start : len(sequence)]


class _HeadRounds:
    """A head's rounds, set up for timing. The head reads `context` tokens, and rolls back there before each round."""

    def __init__(self, head: Head, context: int, most_new: int) -> None:
        self._context, self._tokens = context, filler_tokens(head.target, context + most_new + 1)
        self._session = head_session(head, _KeptStates(head, self._tokens[:-1]))
        self.prefill()

    def prefill(self) -> None:
        self._session.forget(0)
        self._session.read(self._tokens[: self._context + 1], keep=0)

    def draft(self, new: int, drafts: int, length: int, width: int | None) -> int:
        """Read `new` tokens, and make `drafts` drafts of up to `length` tokens. Return the number of passes."""
        session, before = self._session, self._session.passes
        session.forget(self._context)
        session.read(self._tokens[: self._context + new + 1], drafts)
        rows = session.begin(width=width)
        for _ in range(length - 1):
            if not rows.last:
                rows = session.grow(rows, session.head.target_ids(rows.logits.argmax(-1)))
        return session.passes - before


class HeadDrafter(ModelDrafter):
    kind = "head"
    needs_target = True

    def __init__(self, model: Model, target: Model, settings: DraftSettings) -> None:
        super().__init__(model, target, settings)
        self.head = open_head(model, target)
        self.widths = self._widths(settings.block_sizes)
        self.width = self.widths[0] if self.widths else None  # Live runs and profiles use the widest.
        self.grows_trees = not self.widths

    @classmethod
    def recognises(cls, model: Model) -> bool:
        return is_head(model)

    def _widths(self, asked: tuple[int, ...]) -> list[int]:
        """Return a one-pass head's widths, the widest first. A chain head has none."""
        head = self.head
        if not isinstance(head, OnePassHead):
            if asked:
                raise SimlabError(f"'{self.model.name}' drafts one token a pass, so it takes no --block-size.")
            return []
        widths = sorted(asked or [head.width], reverse=True)
        for width in widths:
            check_range("--block-size", width, 1 if head.from_anchor else 2, MAX_DRAFT_TOKENS)
        if widths[0] > head.width:
            message = f"{Path(self.model.name).name} was trained on blocks of {head.width}, narrower than {widths[0]}."
            notify("block-too-wide", message, self.model.name)
        return widths

    @cached_property
    def readout(self) -> Readout:
        # The head is looked up anew each time, as unloading replaces it.
        return replace(super().readout, target_ids=lambda columns: self.head.target_ids(columns))

    def example_scores(self) -> TokenScores:
        return made_up_scores(self.target.vocab_size, self.head.lm_head.in_features, self.model.device)

    def header_fields(self) -> dict[str, Any]:
        fields = super().header_fields() | self.head.header_fields()
        if taken := fields["signals"].keys() & {*self.head.signals}:
            raise SimlabError(f"This head has a signal '{min(taken)}' of its own. Rename yours.")
        fields["signals"] |= dict.fromkeys(self.head.signals, 0)
        return fields | ({"widths": self.widths} if self.widths else {})

    def position_limit(self) -> int | None:
        return None  # Engines run a head as far as its target goes, whatever the head's config says.

    def check_length(self, tokens: int, request_id: str) -> None:
        pass

    def prepare(self, plan: Plan) -> None:
        head = self.head.load()
        if isinstance(head, OnePassHead) and plan.depth < (length := head.block_tokens(self.widths[0])):
            notify(
                "depth-cuts-block",
                f"--depth {plan.depth} keeps only part of the {length} tokens that a block of width {self.widths[0]} "
                f"drafts, so the trace cannot answer an engine at that width. --depth {length} takes no more passes.",
            )

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, str]]:
        with batched_layers(self.head.load(), self.head.device):
            yield {"dtype": str(self.head.dtype).removeprefix("torch."), "device": self.head.device}

    def devices(self) -> set[torch.device]:
        return {torch.device(self.head.device)}

    def weight_bytes(self) -> int:
        return sum(weights.numel() for weights in self.head.parameters()) * self.target.number_bytes

    def unload(self) -> None:
        self.head = open_head(self.model, self.target)  # A newly opened head has no weights.

    def record(self, items: list[Item], plan: Plan, support_of: SupportOf) -> Recorded:
        for item in items:
            yield item, self._record_item(item, plan, support_of(item) if plan.sampling.samples_drafts else None)

    def _record_item(self, item: Item, plan: Plan, support: Support | None) -> dict[str, Any]:
        """Return the item's proposals and trees, in the open form."""
        session = head_session(self.head)
        recorders = [
            _ProposalRecorder(session, self.readout, item, plan, support, width) for width in self.widths or (None,)
        ]
        grower = HeadGrower(session, self.readout)
        trees = TreeRecorder(grower, item, self.settings.trees, plan)
        for starts in read_starts(grower, item, plan):
            for recorder in recorders:
                recorder.add(starts)
            trees.add(starts)
        narrower = {str(recorder.width): recorder.proposals for recorder in recorders[1:]}
        fields = {"proposals": recorders[0].proposals, TARGET_RANK: recorders[0].ranks}
        return fields | ({"narrower": narrower} if narrower else {}) | trees.fields()

    def target_session(self) -> Session:
        return TappedSession(self.head)

    def proposer(self, target: Session, sampling: Sampling, random: np.random.Generator, cache_reuse: bool) -> Proposer:
        assert isinstance(target, TappedSession)
        return HeadProposer(head_session(self.head, target), self.width, sampling, random, self.readout)

    def grower(self, target: Session, tokens: int) -> Grower:
        assert isinstance(target, TappedSession)
        return HeadGrower(head_session(self.head, target), self.readout)

    def probes(self, sizes: ProbeSizes) -> dict[ProbeKey, Probe]:
        """Return a draft model's probes, and also "catch-up" by the tokens read and "block" by the width.

        The drafts of a batch share one context here.
        """
        near = _HeadRounds(self.head, sizes.context, max([1 + _CATCH_UP_TOKENS, *sizes.batch_sizes]))
        width, length = self.width, self.width or _TIMED_TOKENS
        probes: dict[ProbeKey, Probe] = {("drafter prefill", 1, sizes.context): near.prefill}
        for size in (1, *sizes.batch_sizes):
            probes["drafter", size, 1] = partial(near.draft, size, size, length, width)
        for new in (1, 1 + _CATCH_UP_TOKENS):
            probes["catch-up", 1, new] = partial(near.draft, new, 1, 1, width)
        if width:  # Narrower blocks are timed too, so that one profile prices any recorded width.
            for rows in sorted({*self.widths, *(rows for rows in (2, 4, 8, 16) if rows < width)}):
                probes["block", 1, rows] = partial(near.draft, 1, 1, rows, rows)
        if sizes.long_context > sizes.context:
            far = _HeadRounds(self.head, sizes.long_context, 1)
            probes["drafter far", 1, 1] = partial(far.draft, 1, 1, length, width)
        head = self.head
        return probes | self.function_probes(head.block_tokens(width) if width and isinstance(head, OnePassHead) else 1)

    def profile_fields(self, median_ms: dict[ProbeKey, float]) -> dict[str, Any]:
        behind_ms = median_ms["catch-up", 1, 1 + _CATCH_UP_TOKENS] - median_ms["catch-up", 1, 1]
        blocks = {width: ms for (what, _, width), ms in median_ms.items() if what == "block"}
        factors = {width: ms / blocks[self.widths[0]] for width, ms in blocks.items()}
        return {"backlog_ms": max(behind_ms, 0.0) / _CATCH_UP_TOKENS, "width_factor": factors}
