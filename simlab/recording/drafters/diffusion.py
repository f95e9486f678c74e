"""Diffusion drafters, which fill in a block of masks a few tokens a pass: Fast-dLLM v2 and masked language models."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.core.tokens import check_same_tokenizer
from simlab.drafters.base import Proposal, Proposer
from simlab.recording.drafters.base import DraftSettings, ModelDrafter
from simlab.recording.models.model import Model
from simlab.recording.models.probes import Probe, ProbeKey, ProbeSizes, filler_tokens
from simlab.recording.models.sampling import Sampling
from simlab.recording.models.session import Session
from simlab.recording.models.unmasking import (
    BlockPrefill,
    FastDllmWindows,
    MaskedWindows,
    Unmasker,
    Unmasking,
    VocabularyMap,
    Windows,
)
from simlab.recording.plan import Item, Plan, Recorded, SupportOf

_TIMED_TOKENS = 8  # A profile takes the mean pass over a draft this long.


def _wanted(tokens: list[int], reach: int, eos: list[int]) -> int:
    """Return how many tokens a proposal should hold: up to its reach, or up to its first EOS."""
    return next((index + 1 for index, token in enumerate(tokens[:reach]) if token in eos), reach)


class _DiffusionDrafter(ModelDrafter):
    kind = "block"
    runs_model = True
    greedy_because = "a block drafter unmasks greedily"

    def __init__(self, model: Model, target: Model, settings: DraftSettings) -> None:
        super().__init__(model, target, settings)
        if len(settings.block_sizes) > 1:
            raise SimlabError("A diffusion drafter takes one --block-size. Record each size apart, with --completions.")
        if settings.signals:
            raise SimlabError(
                "--signals reads the hidden state of a draft model or a head, and not of a diffusion model."
            )
        block_size = settings.block_sizes[0] if settings.block_sizes else Unmasking.block_size
        self.rule = Unmasking(block_size, settings.sub_block_size, settings.unmask_threshold)
        self.variant = f"unmask{self.rule.threshold:g}"

    def header_fields(self) -> dict[str, Any]:
        return super().header_fields() | {"unmasking": asdict(self.rule)}

    @abstractmethod
    def _windows_for(self, item: Item, depth: int) -> Callable[[list[list[int]]], Windows]:
        """Return a function that opens the model's windows after some prefixes of the item's prompt and output."""

    def _proposals(self, item: Item, plan: Plan) -> Iterator[dict[str, Any]]:
        sequence, open_windows = item.prompt + item.output, self._windows_for(item, plan.depth)
        for low in range(0, len(item.output), plan.batch_size):
            starts = range(low, min(low + plan.batch_size, len(item.output)))
            prefixes = [sequence[: len(item.prompt) + start] for start in starts]
            unmasker = Unmasker(open_windows(prefixes), prefixes, self.rule, self.readout)
            while True:
                sizes = [_wanted(draft["draft"], plan.reach(s), plan.eos) for draft, s in zip(unmasker.drafts, starts)]
                rows = [row for row, draft in enumerate(unmasker.drafts) if len(draft["draft"]) < sizes[row]]
                if not rows:
                    break
                unmasker.step(rows)
            for draft, size in zip(unmasker.drafts, sizes):
                yield {name: values[:size] for name, values in draft.items()}

    def record(self, items: list[Item], plan: Plan, support_of: SupportOf) -> Recorded:
        return ((item, {"proposals": list(self._proposals(item, plan))}) for item in items)

    @abstractmethod
    def _new_proposer(self, cache_reuse: bool) -> Proposer: ...

    def proposer(self, target: Session, sampling: Sampling, random: np.random.Generator, cache_reuse: bool) -> Proposer:
        self.model.load()
        return self._new_proposer(cache_reuse)

    def probes(self, sizes: ProbeSizes) -> dict[ProbeKey, Probe]:
        tokens = filler_tokens(self.target, sizes.context + 1)

        def probe() -> int:
            proposer = self._new_proposer(cache_reuse=True)
            list(itertools.islice(proposer.propose(tokens, ()), _TIMED_TOKENS))
            return proposer.passes

        return {("drafter", 1, 1): probe}


class _UnmaskingProposer(Proposer):
    def __init__(self, drafter: _DiffusionDrafter) -> None:
        self.drafter = drafter

    def _unmask(self, windows: Windows, sequence: list[int], wanted: tuple[str, ...]) -> Iterator[Proposal]:
        unmasker = Unmasker(windows, [sequence], self.drafter.rule, self.drafter.readout)
        draft = unmasker.drafts[0]
        for index in itertools.count():
            before = windows.passes
            while len(draft["draft"]) <= index:
                unmasker.step([0])
            self.passes += windows.passes - before
            yield Proposal(draft["draft"][index], {name: draft[name][index] for name in wanted if name in draft})


class MaskedDrafter(_DiffusionDrafter):
    """A masked language model, such as RoBERTa. Its token ids are mapped to the target's by their text."""

    has_target_tokenizer = False

    def __init__(self, model: Model, target: Model, settings: DraftSettings) -> None:
        super().__init__(model, target, settings)
        self._vocabulary = VocabularyMap(target, model)

    @classmethod
    def recognises(cls, model: Model) -> bool:
        return model.is_masked

    def windows(self, prefixes: list[list[int]]) -> Windows:
        return MaskedWindows(self.model, self._vocabulary, prefixes, self.rule.block_size)

    def _windows_for(self, item: Item, depth: int) -> Callable[[list[list[int]]], Windows]:
        return self.windows

    def _new_proposer(self, cache_reuse: bool) -> Proposer:
        return _MaskedProposer(self)


class _MaskedProposer(_UnmaskingProposer):
    drafter: MaskedDrafter

    def propose(self, sequence: list[int], wanted: tuple[str, ...]) -> Iterator[Proposal]:
        return self._unmask(self.drafter.windows([sequence]), sequence, wanted)


class FastDllmDrafter(_DiffusionDrafter):
    """Fast-dLLM v2, which keeps a cache of the complete blocks before its window."""

    def __init__(self, model: Model, target: Model, settings: DraftSettings) -> None:
        super().__init__(model, target, settings)
        check_same_tokenizer(target, model)

    @classmethod
    def recognises(cls, model: Model) -> bool:
        return model.is_fast_dllm

    def header_fields(self) -> dict[str, Any]:
        return super().header_fields() | {"block_size": self.rule.block_size}

    def _windows_for(self, item: Item, depth: int) -> Callable[[list[list[int]]], Windows]:
        size, vocab_size = self.rule.block_size, self.target.vocab_size
        prefill = BlockPrefill(self.model, (item.prompt + item.output)[:-1], size, len(item.prompt))
        return lambda prefixes: FastDllmWindows(self.model, prefill, list(map(len, prefixes)), size, depth, vocab_size)

    def _new_proposer(self, cache_reuse: bool) -> Proposer:
        return _FastDllmProposer(self, cache_reuse)


class _FastDllmProposer(_UnmaskingProposer):
    def __init__(self, drafter: FastDllmDrafter, cache_reuse: bool) -> None:
        super().__init__(drafter)
        self._vocab_size, self._cache_reuse = drafter.target.vocab_size, cache_reuse
        self._saved: BlockPrefill | None = None

    def propose(self, sequence: list[int], wanted: tuple[str, ...]) -> Iterator[Proposal]:
        model, size, prefill = self.drafter.model, self.drafter.rule.block_size, self._saved
        if prefill is None or prefill.length != len(sequence) // size * size:
            prefill = BlockPrefill(model, sequence, size, len(sequence))
            self.passes += prefill.length > 0
        self._saved = prefill if self._cache_reuse and len(sequence) > size else None
        windows = FastDllmWindows(model, prefill, [len(sequence)], size, MAX_DRAFT_TOKENS, self._vocab_size)
        for index, proposal in enumerate(self._unmask(windows, sequence, wanted)):
            if len(sequence) % size + index >= size:  # The cache pass has overwritten the saved prefill.
                self._saved = None
            yield proposal
