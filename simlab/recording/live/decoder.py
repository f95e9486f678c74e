"""The decoding loops, and the result of decoding one request."""

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.core.tokens import text_pieces, token_texts
from simlab.drafters.base import Proposal, Proposer
from simlab.drafters.table import reusable_from
from simlab.policies.base import DROP, REUSE, Policy
from simlab.policies.runner import Runner, running
from simlab.recording.models.sampling import Sampling, draw
from simlab.recording.models.session import Session
from simlab.simulation.counts import Costs
from simlab.simulation.sweeps.trajectory import Span, spans_of


class Round(NamedTuple):
    """One live round: where it began, its draft, how much of that was accepted, its passes, and what it emitted."""

    start: int
    draft: list[int]
    accepted: int
    passes: int
    emitted: list[int]


def keeps(p: torch.Tensor, q: torch.Tensor, token: int, chance: float) -> bool:
    """Say whether speculative sampling accepts `token`, given the uniform draw `chance`."""
    return bool(chance * q[token] < p[token])


@dataclass
class Decoder:
    """The live decoder of one request."""

    target: Session
    drafter: Proposer
    prompt: list[int]
    max_new_tokens: int
    eos: list[int]
    sampling: Sampling
    random: np.random.Generator
    request_id: str = ""
    signals: Mapping[str, int] = field(default_factory=dict)  # The drafter has these signals, of these widths.
    costs: Costs | None = None  # These are given to a policy that asks for costs.
    learnt: dict[str, Any] = field(default_factory=dict)  # The policy carries this over from earlier requests.
    draft_signals: tuple[str, ...] = ()  # These of the `signals` describe a whole draft.

    def _choose(self, logits: torch.Tensor, proposal: Proposal | None) -> int:
        """Sample the target's token at one position. It is the proposal's token if that is accepted."""
        p = self.sampling.distribution(logits[None])[0]
        if proposal is not None and proposal.probs is not None:
            q = torch.nn.functional.pad(proposal.probs.to(p.device), (0, len(p) - len(proposal.probs)))
            if keeps(p, q, proposal.token, self.random.random()):
                return proposal.token
            residual = (p - q).clamp(min=0)
            p = residual if residual.any() else p
        return int(draw(p[None], [self.random.random()]))

    def _judge(self, logits: torch.Tensor, draft: list[Proposal], room: int) -> tuple[list[int], int]:
        """Return the tokens that the rows of `logits` emit, and how many of them were the draft's."""
        greedy = None if self.sampling.temperature else logits.argmax(-1).tolist()
        emitted, matches = [], 0
        for index in range(min(len(logits), room)):
            proposal = draft[index] if index < len(draft) else None
            emitted.append(greedy[index] if greedy else self._choose(logits[index], proposal))
            matches += proposal is not None and proposal.token == emitted[-1]
            if matches <= index or emitted[-1] in self.eos:
                break
        return emitted, matches

    def _verify(self, sequence: list[int], draft: list[Proposal]) -> torch.Tensor:
        with torch.inference_mode():
            return self.target.logits(sequence + [item.token for item in draft], len(draft) + 1, len(sequence))

    def _draft(self, policy: Runner, sequence: list[int], tail: list[int]) -> list[Proposal]:
        traits, view, label = policy.traits, policy.draft, f"Policy '{policy.spec}'"
        room = self.max_new_tokens - (len(sequence) - len(self.prompt)) - 1
        offer = self.drafter.look(sequence) if room else None
        token_signals = tuple(name for name in traits.signals if name not in self.draft_signals)
        for name in set(traits.signals).intersection(self.draft_signals):
            setattr(view, name, float((offer or {}).get(name, 0)))
        with policy.blamed():
            limit, shortest = min(policy.limit(view), 0 if offer is None else room), policy.shortest(view)
        draft: list[Proposal] = []
        verdict = 0
        for proposal in itertools.islice(self.drafter.propose(sequence, token_signals), limit):
            draft.append(proposal)
            if traits.watches:
                view.length = len(draft)
                if traits.reads_tokens:
                    view.token = proposal.token
                for name in token_signals:
                    value = proposal.signals[name]
                    setattr(view, name, np.array(value) if isinstance(value, list) else value)
                with policy.blamed():
                    verdict = policy.stop(view)
            if verdict or (proposal.token in self.eos and self.drafter.ends_at_eos):
                break
        if verdict == DROP:
            draft.pop()
        judged = verdict == DROP and traits.judges_tokens
        if self.sampling.samples_drafts and (judged or (traits.stops and 0 < len(draft) < shortest)):
            raise SimlabError(
                f"{label} drops sampled tokens, which would bias the output. Use --draft-sampling greedy."
            )
        if len(draft) < shortest:
            return []
        if verdict == REUSE:
            resume = reusable_from([item.token for item in draft], len(draft), tail, len(tail))
            draft += [Proposal(token, {}) for token in tail[resume:]][: room - len(draft)]
        if len(draft) > MAX_DRAFT_TOKENS:
            raise SimlabError(f"{label} drafts more than {MAX_DRAFT_TOKENS} tokens, the limit. Cap its drafts.")
        return draft

    def _unfinished(self, output: list[int]) -> bool:
        return len(output) < self.max_new_tokens and not (output and output[-1] in self.eos)

    def sequential(self, setting: Policy) -> Iterator[Round]:
        """Yield rounds that draft and then verify. A user's policy may raise `Retrace`."""
        output: list[int] = []
        tail: list[int] = []
        seed, sampled = self.sampling.seed % 2**32, self.sampling.samples_drafts
        with running(setting, seed, self.signals, sampled, self.costs, self.learnt) as policy:
            view = policy.draft
            with policy.blamed():
                policy.begin(self.request_id).reset()
            while self._unfinished(output):
                sequence, room, before = self.prompt + output, self.max_new_tokens - len(output), self.drafter.passes
                view.start, view.context, view.remaining, view.length = len(output), len(sequence), room - 1, 0
                policy.clear()
                draft = self._draft(policy, sequence, tail)
                emitted, accepted = self._judge(self._verify(sequence, draft), draft, room)
                tokens = [item.token for item in draft]
                view.length, view.accepted, view.passes = len(draft), accepted, self.drafter.passes - before
                yield Round(len(output), tokens, accepted, view.passes, emitted)
                if draft:
                    self.drafter.verified(len(draft), accepted, len(emitted))
                with policy.blamed():
                    policy.update(view)
                output += emitted
                tail = tokens[accepted + 1 :]
        self.drafter.finish(self.prompt + output)

    def two_devices(self, k: int) -> Iterator[Round]:
        """Yield rounds in which one thread verifies the pending tokens while another drafts k more after them."""

        def extend(sequence: list[int]) -> list[Proposal]:
            with torch.inference_mode():
                return list(itertools.islice(self.drafter.propose(sequence, ()), k))

        output: list[int] = []
        pending: list[Proposal] = []
        with ThreadPoolExecutor(2) as devices:
            while self._unfinished(output):
                sequence, before = self.prompt + output, self.drafter.passes
                tokens = [item.token for item in pending]
                verifying = devices.submit(self._verify, sequence, pending)
                candidate = pending + devices.submit(extend, sequence + tokens).result()
                emitted, matches = self._judge(verifying.result(), candidate, self.max_new_tokens - len(output))
                yield Round(len(output), tokens, min(matches, len(pending)), self.drafter.passes - before, emitted)
                output += emitted
                pending = candidate[matches:] if matches > len(pending) else []


@dataclass
class Generation:
    """One request that was decoded live, with its rounds and its times."""

    id: str
    policy: str
    tokens: list[int]
    text: str
    rounds: list[Round]
    spans: list[Span]
    prefill_ms: float
    decode_ms: float
    plain: "Generation | None" = None  # If the run was checked, this is the same request with no speculation.

    @property
    def tokens_per_second(self) -> float:
        return 1000 * len(self.tokens) / self.decode_ms

    @property
    def departs_at(self) -> int | None:
        """The first output position that differs from plain decoding."""
        return first_difference(self.tokens, self.plain.tokens) if self.plain else None

    def to_dict(self) -> dict[str, Any]:
        names = ("id", "policy", "tokens", "text", "prefill_ms", "decode_ms", "tokens_per_second", "departs_at")
        log = [round_._asdict() | {"drafted": len(round_.draft)} for round_ in self.rounds]
        return {name: getattr(self, name) for name in names} | {"checked": self.plain is not None, "log": log}


def first_difference(ours: list[int], theirs: list[int]) -> int | None:
    differing = (index for index, (a, b) in enumerate(zip(ours, theirs)) if a != b)
    return next(differing, None if len(ours) == len(theirs) else min(len(ours), len(theirs)))


def as_text(tokenizer: Any, prompt: list[int], rounds: list[Round], trees: bool) -> tuple[str, list[Span]]:
    """Return the text that these rounds emitted, and its spans. A tree's rejected nodes get no text."""
    pieces = text_pieces(tokenizer, prompt, [token for round_ in rounds for token in round_.emitted])
    rejected = [round_.draft[round_.accepted :] for round_ in rounds]
    ids = {token for tail in rejected for token in tail}
    texts = dict.fromkeys(ids, "") if trees else token_texts(tokenizer, ids)
    rejected_texts = [[texts[token] for token in tail] for tail in rejected]
    parts = [(round_.start, round_.accepted, tail) for round_, tail in zip(rounds, rejected_texts)]
    return "".join(pieces), spans_of(pieces, parts)
