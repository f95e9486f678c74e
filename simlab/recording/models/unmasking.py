"""Block drafting by parallel unmasking, from many start positions at once, with a masked model or Fast-dLLM v2."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.recording.models.caches import new_cache
from simlab.recording.models.model import Model
from simlab.recording.models.readout import DraftColumns, Readout, TokenScores
from simlab.recording.models.session import PREFILL_TOKENS
from simlab.recording.models.tree import TreeAttention, trunk_of


@dataclass(frozen=True)
class Unmasking:
    """The rule of unmasking. Blocks and sub-blocks are aligned to absolute positions, which count the prompt."""

    block_size: int = 32
    sub_block_size: int = 8
    threshold: float = 0.05

    def __post_init__(self) -> None:
        if not 1 <= self.sub_block_size <= self.block_size <= MAX_DRAFT_TOKENS or self.block_size % self.sub_block_size:
            raise SimlabError(f"--block-size must be a multiple of --sub-block-size, and at most {MAX_DRAFT_TOKENS}.")
        if not 0 <= self.threshold <= 1:
            raise SimlabError("--unmask-threshold is a probability, in 0..1.")


class Windows(Protocol):
    """A model's view of the current block of each row. Tokens are the target's ids, and -1 is a mask."""

    passes: int

    def opening(self, row: int) -> tuple[torch.Tensor, int] | None:
        """Return the logits of the row's first token and their cost in passes, if the prefill gave them."""

    def predict(self, rows: list[int], windows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Run one pass, and return logits [rows, columns, vocabulary] for the given columns of each window."""

    def advance(self, rows: list[int], windows: torch.Tensor) -> torch.Tensor | None:
        """Move past full windows. If that takes a pass, return its logits for each next block's first token."""


class Unmasker:
    """Drafts from the ends of `prefixes`. A row's tokens do not depend on how many of them are wanted."""

    def __init__(self, model: Windows, prefixes: list[list[int]], rule: Unmasking, readout: Readout) -> None:
        self.model, self.rule, self.readout = model, rule, readout
        size = rule.block_size
        self._windows = torch.full((len(prefixes), size), -1)
        self._origins = [-(len(prefix) % size) for prefix in prefixes]  # This is each column 0's index in its draft.
        self._passes = [0] * len(prefixes)
        self._ahead: list[dict[int, dict[str, Any]]] = [{} for _ in prefixes]  # These are unmasked, but follow a mask.
        self.drafts: list[DraftColumns] = [readout.empty_draft() | {"passes": []} for _ in prefixes]
        for row, prefix in enumerate(prefixes):
            held = len(prefix) % size
            self._windows[row, :held] = torch.tensor(prefix[len(prefix) - held :], dtype=torch.long)
            if (opening := model.opening(row)) is not None:
                self._passes[row] = opening[1]
                self._reveal([row], [0], self._probs(opening[0][None]))

    def _probs(self, logits: torch.Tensor) -> torch.Tensor:
        return self.readout.logits(logits.flatten(0, -2)).float().softmax(-1).unflatten(0, logits.shape[:-1])

    def _reveal(self, rows: list[int], columns: list[int], probs: torch.Tensor) -> None:
        revealed = self.readout.describe(TokenScores(probs), probs, probs.argmax(-1))
        for index, (row, column) in enumerate(zip(rows, columns)):
            self._windows[row, column] = revealed["draft"][index]
            ahead, draft = self._ahead[row], self.drafts[row]
            ahead[self._origins[row] + column] = {name: values[index] for name, values in revealed.items()}
            while len(draft["draft"]) in ahead:
                for name, value in (ahead.pop(len(draft["draft"])) | {"passes": self._passes[row]}).items():
                    draft[name].append(value)

    def _unmask(self, rows: list[int]) -> None:
        windows, span = self._windows[rows], self.rule.sub_block_size
        first_mask = (windows < 0).int().argmax(-1)
        columns = (first_mask // span * span)[:, None] + torch.arange(span)
        probs = self._probs(self.model.predict(rows, windows, columns))
        best = probs.amax(-1).cpu().masked_fill(windows.gather(-1, columns) >= 0, -1)
        chosen = best > self.rule.threshold
        chosen[torch.arange(len(rows)), best.argmax(-1)] = True
        for row in rows:
            self._passes[row] += 1
        self._reveal([rows[i] for i in chosen.nonzero()[:, 0].tolist()], columns[chosen].tolist(), probs[chosen])

    def step(self, rows: list[int]) -> None:
        """Run one step on the rows that want more tokens. They move on to their next blocks together."""
        masked = [row for row in rows if self._windows[row].min() < 0]
        if masked:
            self._unmask(masked)
            return
        logits = self.model.advance(rows, self._windows[rows])
        self._windows[rows] = -1
        for row in rows:
            self._origins[row] += self.rule.block_size
            self._passes[row] += logits is not None
        if logits is not None:
            self._reveal(rows, [0] * len(rows), self._probs(logits))


_LEAST_SHARED = 0.9  # A masked drafter must have at least this share of the target's tokens.
_MASK_ID = 151665  # Fast-dLLM's published checkpoints have this mask token, which serves if a config names none.


class VocabularyMap:
    """A map between a target's token ids and a masked drafter's, matched by their token strings."""

    def __init__(self, target: Model, drafter: Model) -> None:
        ours, theirs, tokenizer = target.tokenizer.get_vocab(), drafter.tokenizer.get_vocab(), drafter.tokenizer
        if tokenizer.mask_token_id is None:
            raise SimlabError(f"'{drafter.name}' has no mask token.")
        shared = {index: theirs[text] for text, index in ours.items() if text in theirs and index < target.vocab_size}
        if len(shared) < _LEAST_SHARED * len(ours):
            raise SimlabError(
                f"'{target.name}' and '{drafter.name}' have different tokenizers: only {len(shared) / len(ours):.0%} "
                "of the target's tokens exist in the drafter. Use a pair such as gpt2 and roberta-base."
            )
        shared = {index: other for index, other in shared.items() if other != tokenizer.mask_token_id}
        self.to_drafter = torch.full((target.vocab_size + 1,), tokenizer.unk_token_id or 0)
        self.to_drafter[list(shared)] = torch.tensor(list(shared.values()))
        self.to_drafter[-1] = tokenizer.mask_token_id  # Index -1 maps to the mask.
        self.unshared = torch.ones(target.vocab_size, dtype=torch.bool)
        self.unshared[list(shared)] = False


class MaskedWindows:
    """A masked model's windows. A row is the start token, as much context as fits, the window and the end token.

    The model has no cache, so every pass reads the whole context.
    """

    def __init__(self, model: Model, vocabulary: VocabularyMap, prefixes: list[list[int]], block_size: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._contexts = [prefix[: len(prefix) // block_size * block_size] for prefix in prefixes]
        tokenizer = model.tokenizer
        self._start, self._end = ([] if i is None else [i] for i in (tokenizer.cls_token_id, tokenizer.sep_token_id))
        positions = getattr(model.config, "max_position_embeddings", 514) - 2  # RoBERTa leaves two positions unused.
        self._room = min(tokenizer.model_max_length, positions) - 2 - block_size
        if self._room < 1:
            raise SimlabError(f"A block of {block_size} leaves '{model.name}' no room for context. Lower --block-size.")
        self.passes = 0

    def opening(self, row: int) -> None:
        return None

    def predict(self, rows: list[int], windows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        self.passes += 1
        model, vocabulary = self._model, self._vocabulary
        contexts = [self._contexts[row][-self._room :] for row in rows]
        inputs = [
            self._start + vocabulary.to_drafter[context + window].tolist() + self._end
            for context, window in zip(contexts, windows.tolist())
        ]
        longest, pad = max(map(len, inputs)), model.tokenizer.pad_token_id or 0
        places = columns + torch.tensor([len(self._start) + len(context) for context in contexts])[:, None]

        def pick(values: torch.Tensor) -> torch.Tensor:
            return values[torch.arange(len(rows))[:, None], places]

        def narrow(layer: Any, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
            return (pick(arguments[0]),)

        # The output layer is the widest, so a hook narrows its input to the wanted positions.
        with model.module.get_output_embeddings().register_forward_pre_hook(narrow):
            logits = model.module(
                input_ids=model.tensor([row + [pad] * (longest - len(row)) for row in inputs]),
                attention_mask=model.tensor([[1] * len(row) + [0] * (longest - len(row)) for row in inputs]),
            ).logits
        logits = logits if logits.shape[1] == columns.shape[1] else pick(logits)
        return logits[..., vocabulary.to_drafter[:-1]].masked_fill(vocabulary.unshared.to(logits.device), -math.inf)

    def advance(self, rows: list[int], windows: torch.Tensor) -> None:
        for row, window in zip(rows, windows.tolist()):
            self._contexts[row] = self._contexts[row] + window


class BlockPrefill:
    """Fast-dLLM's cache of a sequence's complete blocks, and the logits after each that ends at or past `start`."""

    def __init__(self, model: Model, sequence: list[int], block_size: int, start: int) -> None:
        self.length = len(sequence) // block_size * block_size
        self.logits: dict[int, torch.Tensor] = {}
        cache, stride = new_cache(), max(PREFILL_TOKENS // block_size, 1) * block_size
        for low in range(0, self.length, stride):
            high = min(low + stride, self.length)
            blocks = model.tensor(range(high)) // block_size
            mask = (blocks[low:, None] >= blocks)[None, None]
            logits = model.forward(
                [sequence[low:high]], max(high - max(low, start - 1), 1), attention_mask=mask, cache=cache
            ).logits[0]
            for end in range(low + block_size, high + 1, block_size):
                if end >= start:
                    self.logits[end] = logits[end - high - 1].clone()
        self.trunk = trunk_of(cache)


class FastDllmWindows:
    """Fast-dLLM's windows, whose rows begin after the first `lengths` tokens of a prefilled sequence.

    Fast-dLLM v2 runs on the stock Qwen2 layers. Its attention is causal between blocks and full inside one, and its
    logits at a position predict the token after it.
    """

    def __init__(
        self, model: Model, prefill: BlockPrefill, lengths: list[int], block_size: int, depth: int, vocab_size: int
    ) -> None:
        self._prefill, self._lengths, self._size, self._vocab_size = prefill, lengths, block_size, vocab_size
        self._mask_id = getattr(model.config, "mask_token_id", None) or _MASK_ID
        complete = [length // block_size * block_size for length in lengths]
        self._tree = TreeAttention(model, [prefill.trunk], [0] * len(lengths), complete, room=depth + 2 * block_size)
        self.passes = 0

    def opening(self, row: int) -> tuple[torch.Tensor, int] | None:
        length = self._lengths[row]
        if length % self._size:
            return None
        # Only a prefix of more than one block has a prefill. For exactly one block, the cache pass is counted here.
        return self._prefill.logits[length][: self._vocab_size], int(length == self._size)

    def predict(self, rows: list[int], windows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        self.passes += 1
        logits = self._tree.run(rows, windows.masked_fill(windows < 0, self._mask_id), commit=False)
        return logits[torch.arange(len(rows))[:, None], (columns - 1).clamp(min=0), : self._vocab_size]

    def advance(self, rows: list[int], windows: torch.Tensor) -> torch.Tensor:
        self.passes += 1
        return self._tree.run(rows, windows)[:, -1, : self._vocab_size]
