"""Runs the target with torch: it completes prompts, or gives its distribution along outputs that exist already."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from simlab.core.errors import SimlabError
from simlab.recording.models.caches import is_attention, is_simple, join, keep_rows
from simlab.recording.models.model import Model
from simlab.recording.models.sampling import check_not_nan, draw
from simlab.recording.models.session import Session
from simlab.recording.plan import Item, Plan, Support

SUPPORT_TOKENS = 4096  # At most this many tokens of the target's distribution are kept at a position.
SUPPORT_TAIL = 1e-5  # Fewer are kept if they leave out no more than this much probability.
_SCORED_TOKENS = 128  # The full logits of this many positions are held at once.
# Outputs are not the target's samples if their mean surprise is off by this many nats, and this many standard errors.
_SURPRISE_NATS, _SURPRISE_ERRORS = 0.1, 5


class _PaddedBatch:
    """Prompts that decode together, padded on the left. Each is prefilled alone, so padding costs no work."""

    def __init__(self, model: Model, prompts: list[list[int]]) -> None:
        self.model = model
        sessions = [Session(model) for _ in prompts]
        self.logits = torch.cat([session.logits(prompt) for session, prompt in zip(sessions, prompts)])
        longest = max(map(len, prompts))
        self.mask = model.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        self.cache = join([session.cache for session in sessions])

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        if len(rows) < len(self.mask):
            keep_rows(self.cache, rows)
        positions = self.mask[rows].sum(-1, keepdim=True)
        self.mask = torch.nn.functional.pad(self.mask[rows], (0, 1), value=1)
        padding = {"attention_mask": self.mask, "position_ids": positions} if self.model.takes_positions else {}
        result = self.model.forward([[token] for token in tokens], 1, cache=self.cache, use_cache=True, **padding)
        self.logits = result.logits[:, 0]


class _SinglePrompt:
    """One prompt, for a model that cannot handle padding."""

    def __init__(self, model: Model, prompts: list[list[int]]) -> None:
        self.session, self.sequence = Session(model), list(prompts[0])
        self.logits = self.session.logits(self.sequence)

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        self.sequence += tokens
        self.logits = self.session.logits(self.sequence)


def _can_pad(model: Model) -> bool:
    """Say whether prompts of unequal length can share a pass. Only attention layers notice the padding."""
    cache = Session(model).cache
    return is_simple(cache) and (
        model.takes_positions or (model.is_recurrent and not any(map(is_attention, cache.layers)))
    )


def _support(probs: torch.Tensor, token: int) -> tuple[np.ndarray, np.ndarray]:
    top = probs.topk(min(SUPPORT_TOKENS, len(probs)))
    ids = top.indices[top.values.cumsum(0) - top.values < 1 - SUPPORT_TAIL]
    ids = torch.cat([ids[ids != token], ids.new_tensor([token])])
    return ids.int().cpu().numpy(), probs[ids].cpu().numpy()


def _decode(
    decoder: _PaddedBatch | _SinglePrompt, items: list[Item], plan: Plan, advance: Callable[[int], None]
) -> Iterator[tuple[Item, list[int], Support]]:
    running: list[tuple[Item, list[int], Support, np.random.Generator]] = [
        (item, [], [], plan.sampling.generator(item.id, 0)) for item in items
    ]
    while True:
        check_not_nan(decoder.logits, "target")
        if plan.sampling.temperature:
            probs = plan.sampling.distribution(decoder.logits)
            tokens = draw(probs, [random.random() for *_, random in running]).tolist()
        else:
            tokens = decoder.logits.argmax(-1).tolist()
        rows = []
        for row, ((item, output, support, _), token) in enumerate(zip(running, tokens)):
            output.append(token)
            if plan.sampling.samples_drafts:
                support.append(_support(probs[row], token))
            if token in plan.eos or len(output) == plan.max_new_tokens:
                advance(plan.max_new_tokens - len(output))
                yield item, output, support
            else:
                rows.append(row)
        advance(len(running))
        if not rows:
            return
        # The last rows fill the gaps, so that the others' caches stay where they are.
        spare = [row for row in rows if row >= len(rows)]
        rows = [row if row in rows else spare.pop() for row in range(len(rows))]
        running = [running[row] for row in rows]
        decoder.advance(rows, [tokens[row] for row in rows])


def generate_outputs(
    model: Model, items: list[Item], plan: Plan, advance: Callable[[int], None]
) -> Iterator[tuple[Item, list[int], Support]]:
    """Yield each item with its output and support, as it finishes. `advance` counts max_new_tokens for each item."""
    decoder_type, size = (_PaddedBatch, plan.batch_size) if _can_pad(model) else (_SinglePrompt, 1)
    ordered = sorted(items, key=lambda item: -len(item.prompt))
    for low in range(0, len(ordered), size):
        batch = ordered[low : low + size]
        yield from _decode(decoder_type(model, [item.prompt for item in batch]), batch, plan, advance)


def score_outputs(model: Model, items: list[Item], plan: Plan) -> list[Support]:
    """Return the support along each output, from one pass over it. Refuse outputs that this sampling would not give.

    A sample's surprise, -log p, has the distribution's entropy as its mean, which is what the outputs are tested by.
    """
    supports, excess, variance = [], 0.0, 0.0
    for item in items:
        session, support = Session(model), Support()
        for low in range(0, len(item.output), step := plan.rows(_SCORED_TOKENS)):
            part = item.output[low : low + step]
            logits = session.logits(item.prompt + item.output[: low + len(part) - 1], len(part))
            check_not_nan(logits, "target")
            probs, tokens = plan.sampling.distribution(logits), torch.tensor(part, device=logits.device)[:, None]
            surprises = -probs.clamp(min=1e-30).log()
            entropy = (probs * surprises).sum(-1, keepdim=True)
            variance += float((probs * (surprises - entropy) ** 2).sum())
            # Rounding may move a token that was sampled across the edge of top-k or top-p.
            uncut = (logits.float() / plan.sampling.temperature).softmax(-1).gather(-1, tokens).clamp(min=1e-30)
            chances = torch.maximum(probs.gather(-1, tokens), uncut)
            excess += float((-chances.log() - entropy).sum())
            support += map(_support, probs.scatter(-1, tokens, chances), part)
        supports.append(support)
    if abs(excess) > max(_SURPRISE_NATS * sum(map(len, supports)), _SURPRISE_ERRORS * (variance + 1) ** 0.5):
        raise SimlabError(
            f"These outputs are far {'less' if excess > 0 else 'more'} likely than samples of '{model.name}' at this "
            "--temperature, --top-p and --top-k, so sampled drafts would be scored wrongly. Give the model and the "
            "settings that wrote them, or --draft-sampling greedy."
        )
    return supports
