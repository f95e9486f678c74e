"""A draft model: a small causal language model that drafts one token a pass, recorded as a spine and branches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from simlab.core.notes import notify
from simlab.core.tokens import check_same_tokenizer
from simlab.drafters.base import Proposal, Proposer
from simlab.recording.drafters.base import DraftSettings, ModelDrafter
from simlab.recording.models.caches import State
from simlab.recording.models.growers import Grower, ModelGrower
from simlab.recording.models.model import Model
from simlab.recording.models.probes import Probe, ProbeKey, ProbeSizes, model_probes
from simlab.recording.models.readout import DraftColumns, Readout, TokenScores
from simlab.recording.models.sampling import Sampling, draw
from simlab.recording.models.session import LengthTrial, Session
from simlab.recording.models.tree import TreeAttention, branch_limit, tree_fits, trunk_of
from simlab.recording.plan import Item, Plan, Recorded, Support, SupportOf
from simlab.recording.trees import TreeRecorder, read_starts
from simlab.traces.encode import TARGET_RANK

SPINE_TOKENS = 128  # The full logits of this many positions are held at once.
_PENDING_TOKENS = 32  # A live recurrent drafter saves a state for at most this many of the tokens that it reads.


@dataclass
class _Branch:
    item: Item
    session: Session
    at: int
    state: State  # The drafter's recurrent layers held this before the spine's token.
    last: int
    room: int
    draft: DraftColumns
    random: np.random.Generator


def couple(q: torch.Tensor, output: list[int], support: Support, uniforms: np.ndarray) -> torch.Tensor:
    """Return the drafts that speculative sampling would have made, given that the target emitted `output`.

    A draft is the output x with probability min(1, q(x)/p(x)), and otherwise a draw from (q - p)+. Outside its kept
    support, p is taken as proportional to q. That can only change which wrong token is drafted. Each row has two
    `uniforms`.
    """
    p = q.clone()
    for row, (ids, probs) in enumerate(support):
        known = torch.as_tensor(ids, device=q.device).long()
        p[row, known] = 0
        p[row] *= max(1 - float(probs.sum()), 0) / p[row].sum().clamp(min=1e-20)
        p[row, known] = torch.as_tensor(probs, device=q.device)
    emitted = torch.as_tensor(output, device=q.device)[:, None]
    residual = (q - p).clamp(min=0).scatter(-1, emitted, 0)
    ratio = (q.gather(-1, emitted) / p.gather(-1, emitted))[:, 0]
    kept = (torch.as_tensor(uniforms[:, 0]).to(ratio) < ratio) | (residual.sum(-1) == 0)
    return torch.where(kept, emitted[:, 0], draw(residual, uniforms[:, 1]))


def _spine(
    session: Session,
    item: Item,
    fields: dict[str, Any],
    support: Support | None,
    plan: Plan,
    readout: Readout,
    together: bool,
) -> Iterator[list[_Branch]]:
    """Fill in the item's spine, part by part, and yield the branches that are still to grow from each part."""
    random, saves_states = plan.sampling.generator(item.id, 1), together and session.model.is_recurrent
    low, size = 0, 1 if saves_states else SPINE_TOKENS
    while part := item.output[low : low + size]:
        sequence = item.prompt + item.output[: low + len(part) - 1]
        settled = len(item.prompt) + low if saves_states else None
        scores = readout.scores(session.model, partial(session.logits, sequence, len(part), settled))
        probs = plan.sampling.draft_distribution(scores.logits)
        if support is None:
            tokens = probs.argmax(-1)
        else:
            probs = torch.nn.functional.pad(probs, (0, readout.vocab_size - probs.shape[1]))
            tokens = couple(probs, part, support[low : low + size], random.random((len(part), 2)))
        for name, values in (
            readout.describe(scores, probs, tokens) | {TARGET_RANK: readout.ranks(scores, part)}
        ).items():
            fields[name] += values
        branches = []
        for at, token in enumerate(fields["draft"][low:], low):
            room = plan.reach(at) - 1
            # Engines draft on past an EOS, so even a right one has a branch. Replay cuts drafts there by default.
            if token != item.output[at] or (token in plan.eos and room > 0):
                grown = fields["branches"][str(at)] = readout.empty_draft()
                if room > 0:
                    state = session.state_after(len(item.prompt) + at) if together else {}
                    branch_random = plan.sampling.generator(item.id, 2, at)
                    branches.append(_Branch(item, session, at, state, token, room, grown, branch_random))
        low += size
        if saves_states:  # A part holds a state for each position, and the first part has shown a state's size.
            size = min(SPINE_TOKENS, branch_limit(session.state_after(len(sequence)), plan.batch_size))
        yield branches


def _extend(branches: list[_Branch], scores: TokenScores, plan: Plan, readout: Readout) -> None:
    """Add one token to each branch."""
    probs = plan.sampling.draft_distribution(scores.logits)
    sampled = plan.sampling.samples_drafts
    tokens = draw(probs, [branch.random.random() for branch in branches]) if sampled else probs.argmax(-1)
    columns = readout.describe(scores, probs, tokens)
    for row, branch in enumerate(branches):
        for name, values in columns.items():
            branch.draft[name].append(values[row])
        branch.last, branch.room = columns["draft"][row], branch.room - 1


def _grow_together(model: Model, branches: list[_Branch], plan: Plan, readout: Readout) -> None:
    passes = -(-len(branches) // branch_limit(branches[0].state, plan.batch_size)) if branches else 0
    for index in range(passes):
        group = branches[index * len(branches) // passes : (index + 1) * len(branches) // passes]
        sessions = list(dict.fromkeys(branch.session for branch in group))
        tree = TreeAttention(
            model,
            [trunk_of(session.cache) for session in sessions],
            [sessions.index(branch.session) for branch in group],
            [len(branch.item.prompt) + branch.at for branch in group],
            max(branch.room for branch in group),
            [branch.state for branch in group],
        )
        while rows := [row for row, branch in enumerate(group) if branch.room]:
            scores = readout.scores(model, partial(tree.run, rows, [[group[row].last] for row in rows]))
            _extend([group[row] for row in rows], scores, plan, readout)


def _grow_singly(model: Model, branches: list[_Branch], plan: Plan, readout: Readout) -> None:
    for branch in branches:
        sequence = branch.item.prompt + branch.item.output[: branch.at]
        settled = len(sequence)
        while branch.room:
            sequence.append(branch.last)
            _extend(
                [branch], readout.scores(model, partial(branch.session.logits, sequence, 1, settled)), plan, readout
            )


def _record_branches(model: Model, items: list[Item], plan: Plan, readout: Readout, support_of: SupportOf) -> Recorded:
    """Yield each item with its spine and branches, in the open form."""
    together = tree_fits(model, max(len(item.prompt) + len(item.output) for item in items) + plan.depth)
    if not together:
        text = f"Tree attention does not fit the layers of '{model.name}', so its branches are recorded one at a time."
        notify("no-tree-attention", text, model.name, severity="info")
    waiting: list[tuple[Item, dict[str, Any]]] = []
    branches: list[_Branch] = []
    for item in items:
        fields: dict[str, Any] = {**readout.empty_draft(), "branches": {}, TARGET_RANK: []}
        support = support_of(item) if plan.sampling.samples_drafts else None
        for new in _spine(Session(model), item, fields, support, plan, readout, together):
            branches += new
            # States are large, so they cannot wait for the end of a long request.
            if new and new[0].state and len(branches) >= (limit := branch_limit(new[0].state, plan.batch_size)):
                _grow_together(model, branches[:limit], plan, readout)
                del branches[:limit]
        waiting.append((item, fields))
        half_full = branches and 2 * len(branches) >= branch_limit(branches[0].state, plan.batch_size)
        if half_full or len(waiting) == plan.batch_size or not together or item is items[-1]:
            (_grow_together if together else _grow_singly)(model, branches, plan, readout)
            yield from waiting
            waiting, branches = [], []


class DraftModelProposer(Proposer):
    def __init__(self, session: Session, readout: Readout, sampling: Sampling, random: np.random.Generator) -> None:
        self._session, self._readout, self._sampling, self._random = session, readout, sampling, random
        self._previous_length: int | None = None

    def prefill(self, prompt: list[int]) -> None:
        if len(prompt) > 1:
            self._session.logits(prompt[:-1])

    def propose(self, sequence: list[int], wanted: tuple[str, ...]) -> Iterator[Proposal]:
        # On two devices, the tokens added since the last call may yet be rejected.
        length = len(sequence)
        settled = min(max(self._previous_length or length, length - _PENDING_TOKENS), length)
        self._previous_length = length
        sequence = list(sequence)
        while True:
            scores = self._readout.scores(
                self._session.model, partial(self._session.logits, sequence, 1, settled), wanted
            )
            self.passes += 1
            token, signals, probs = self._readout.draft_one(scores, self._sampling, self._random, wanted)
            sequence.append(int(token))
            yield Proposal(sequence[-1], signals, None if probs is None else probs[0])


class DraftModel(ModelDrafter):
    kind = "autoregressive"
    grows_trees = runs_model = True

    def __init__(self, model: Model, target: Model, settings: DraftSettings) -> None:
        super().__init__(model, target, settings)
        check_same_tokenizer(target, model)
        self._tree_fits = LengthTrial(partial(tree_fits, model))

    @classmethod
    def recognises(cls, model: Model) -> bool:
        return True

    def header_fields(self) -> dict[str, Any]:
        sizes = {"target_vocab_size": self.target.vocab_size, "drafter_vocab_size": self.model.vocab_size}
        return super().header_fields() | sizes

    def record(self, items: list[Item], plan: Plan, support_of: SupportOf) -> Recorded:
        shapes = self.settings.trees
        for item, fields in _record_branches(self.model, items, plan, self.readout, support_of):
            if shapes:
                longest = len(item.prompt) + len(item.output) + max(shape.steps for shape in shapes)
                grower = self.grower(None, longest)
                trees = TreeRecorder(grower, item, shapes, plan)
                for starts in read_starts(grower, item, plan):
                    trees.add(starts)
                fields |= trees.fields()
            yield item, fields

    def grower(self, target: Session | None, tokens: int) -> Grower:
        return ModelGrower(Session(self.model), self.readout, self._tree_fits(tokens))

    def proposer(self, target: Session, sampling: Sampling, random: np.random.Generator, cache_reuse: bool) -> Proposer:
        self.model.load()
        return DraftModelProposer(Session(self.model), self.readout, sampling, random)

    def probes(self, sizes: ProbeSizes) -> dict[ProbeKey, Probe]:
        # After a fully accepted draft, the drafter's next pass has two tokens to read.
        return model_probes("drafter", self.model, sizes, widths=(1, 2), batch_widths=(1,)) | self.function_probes()
