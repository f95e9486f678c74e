"""Grows draft trees by beam search, as SGLang and EAGLE-2 do. The same code records them and runs them live."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from simlab.core.errors import SimlabError
from simlab.drafters.base import Proposer
from simlab.recording.models.heads.drafting import HeadSession
from simlab.recording.models.readout import Readout
from simlab.recording.models.sampling import check_not_nan
from simlab.recording.models.session import Session
from simlab.recording.models.tree import TreeAttention, branch_limit, trunk_of
from simlab.traces.tree_shape import TreeShape

# A Step takes tokens and their parents among the last call's rows, and returns logits [rows, vocabulary].
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Forest(NamedTuple):
    """Trees of one shape. Each tensor is [trees, nodes], with the nodes in the order of their steps."""

    shape: TreeShape
    tokens: torch.Tensor
    parents: torch.Tensor  # A child of the root has the parent -1.
    scores: torch.Tensor  # A score is the log-probability of the path to the node.

    def _ranks(self, steps: int) -> torch.Tensor:
        """Rank the nodes of the first `steps` by score. A tie goes to the earlier node, and so to a parent."""
        scores = self.scores[:, : self.shape._replace(steps=steps).grown]
        return scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)

    def best(self, nodes: int) -> tuple[list[int], list[int]]:
        """Return the tokens of the first tree's best nodes, and their parents as indices among them, or -1."""
        kept = (self._ranks(self.shape.steps)[0] < nodes).nonzero()[:, 0]
        places = {node: place for place, node in enumerate(kept.tolist())} | {-1: -1}
        return self.tokens[0, kept].tolist(), [places[parent] for parent in self.parents[0, kept].tolist()]

    def ranks_along(self, paths: Sequence[Sequence[int]], steps: int) -> list[list[int]]:
        """Return, for each tree, the ranks of the nodes along its path, for as far as the tree holds the path."""
        ranks = self._ranks(steps)
        tokens, parents = self.tokens[:, : ranks.shape[1]], self.parents[:, : ranks.shape[1]]
        wanted = tokens.new_tensor([[*path[:steps], *[-1] * (steps - len(path))] for path in paths])
        node, by_depth = torch.full_like(wanted[:, :1], -1), []
        for depth in range(steps):
            held, child = ((parents == node) & (tokens == wanted[:, depth, None])).int().max(-1, keepdim=True)
            by_depth.append(torch.where(held > 0, ranks.gather(1, child), -1))
            node = torch.where(held > 0, child, -2)  # No node has the parent -2.
        return [[rank for rank in row if rank >= 0] for row in torch.cat(by_depth, 1).tolist()]


def grow_forest(logits: torch.Tensor, step: Step, shape: TreeShape, readout: Readout) -> Forest:
    """Grow one tree from each row of `logits`, in `shape.steps - 1` calls of `step`.

    Each step gives the `topk` likeliest children to each of the `topk` best nodes of the step before.
    """
    count, topk = len(logits), shape.topk
    if topk > (size := min(logits.shape[-1], readout.vocab_size)):
        raise SimlabError(f"The tree {shape.spec} needs {topk} tokens, but the drafter has only {size}.")
    trees = torch.arange(count, device=logits.device)[:, None]
    beam, beam_scores = torch.full_like(trees, -1), torch.zeros_like(trees, dtype=torch.float32)
    levels: list[tuple[torch.Tensor, ...]] = []
    for depth in range(1, shape.steps + 1):
        top = readout.logits(logits).float().log_softmax(-1).topk(topk)
        tokens = readout.target_ids(top.indices).view(count, -1)
        scores = (beam_scores[..., None] + top.values.view(count, -1, topk)).flatten(1)
        levels.append((tokens, beam.repeat_interleave(topk, 1), scores))
        if depth < shape.steps:
            beam_scores, chosen = scores.topk(topk)
            rows = trees * beam.shape[1] + chosen // topk
            beam = chosen + sum(level[0].shape[1] for level in levels[:-1])
            logits = step(tokens.gather(1, chosen).flatten(), rows.flatten())
    forest = Forest(shape, *(torch.cat(parts, 1) for parts in zip(*levels)))
    check_not_nan(forest.scores, "drafter")
    return forest


_BATCH_SIZE = 16  # A tree's step takes as many rows in a pass as chains do at this batch size.


class Grower(Proposer, ABC):
    """A drafter of trees for one request: `read` a sequence, and then `grow` trees from its last positions."""

    first_start = 0  # This is the first output position that a tree can start from.
    rows = branch_limit({}, _BATCH_SIZE)  # One pass should take at most this many rows.

    @abstractmethod
    def read(self, sequence: list[int], keep: int = 1) -> None:
        """Catch up with `sequence`, which extends the one before. A tree can follow each of its last `keep` tokens."""

    @abstractmethod
    def grow(self, shape: TreeShape, which: slice = slice(None)) -> Forest:
        """Return the trees from the positions that `read` kept, or from `which` of them."""


class HeadGrower(Grower):
    first_start = 1

    def __init__(self, session: HeadSession, readout: Readout) -> None:
        self._session, self._readout = session, readout

    def prefill(self, prompt: list[int]) -> None:
        self._session.read(prompt, keep=0)

    def read(self, sequence: list[int], keep: int = 1) -> None:
        self._session.read(sequence, keep)

    def grow(self, shape: TreeShape, which: slice = slice(None)) -> Forest:
        rows = self._session.begin(which)

        def step(tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
            nonlocal rows
            rows = self._session.grow(rows, tokens, parents)
            return rows.logits

        return grow_forest(rows.logits, step, shape, self._readout)


class ModelGrower(Grower):
    """A draft model's grower. Unless tree attention fits the model (`together`), each node runs separately."""

    def __init__(self, session: Session, readout: Readout, together: bool) -> None:
        self._session, self._readout, self._together = session, readout, together

    def prefill(self, prompt: list[int]) -> None:
        if len(prompt) > 1:
            self._session.logits(prompt[:-1])

    def read(self, sequence: list[int], keep: int = 1) -> None:
        self._sequence, self._lengths = sequence, range(len(sequence) - keep + 1, len(sequence) + 1)
        self._logits = self._session.logits(sequence, keep, settled=self._lengths[0])
        self.rows = branch_limit(self._session.state_after(len(sequence)), _BATCH_SIZE) if self._together else 1

    def _in_one_pass(self, lengths: range, steps: int) -> Step:
        session = self._session
        states = [session.state_after(length) for length in lengths]
        tree = TreeAttention(session.model, [trunk_of(session.cache)], [0] * len(lengths), lengths, steps - 1, states)

        def step(tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
            tree.fork(parents.tolist())
            return tree.run(list(range(len(tokens))), tokens[:, None])[:, 0]

        return step

    def _one_by_one(self, lengths: range) -> Step:
        paths = [self._sequence[:length] for length in lengths]

        def step(tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
            paths[:] = [[*paths[parent], token] for parent, token in zip(parents.tolist(), tokens.tolist())]
            return torch.cat([self._session.logits(path, settled=lengths[0]) for path in paths])

        return step

    def grow(self, shape: TreeShape, which: slice = slice(None)) -> Forest:
        lengths = self._lengths[which]
        step = self._in_one_pass(lengths, shape.steps) if self._together else self._one_by_one(lengths)
        return grow_forest(self._logits[which], step, shape, self._readout)
