"""The drafters that a trace records: a draft model, a diffusion model, or none at all."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from simlab.core.errors import SimlabError, Unanswerable, one_of, suggest
from simlab.drafters.base import Drafter, DrafterTraits, spec_text
from simlab.drafters.methods import DRAFT_MODEL, FREE, METHODS, Cost
from simlab.drafters.table import CLOSED, KNOWN, MATCHED, DraftTable, new_table, proposal_table, spine_entries
from simlab.policies import Setting
from simlab.traces import Header, RowGroup
from simlab.traces.forms import form_of
from simlab.traces.forms.proposals import PROPOSAL
from simlab.traces.header import USUAL_SIGNALS
from simlab.traces.row_group import offsets_of

RECORDED = "recorded"  # Specs use this name for a trace's own drafter.


class RecordedDrafter(Drafter):
    """The drafter that a trace holds. `options` are those of the spec `recorded:key=value`."""

    _option_names: tuple[str, ...] = ()
    _noun = "drafter"  # Messages call the drafter this.

    def __init__(self, header: Header, options: dict[str, str]) -> None:
        if options and not self._option_names:
            raise SimlabError(f"The drafter 'recorded' takes no options on a trace of kind '{header.kind}'.")
        for key in options:
            one_of(f"option of a recorded {self._noun}", key, self._option_names)
        self.header, self._options = header, options

    @cached_property
    def traits(self) -> DrafterTraits:
        own = tuple(name for name in self.header.signals if name in str(self.header.get("own_signals", "")).split())
        is_label = bool(self.header.get("drafter_is_label"))
        return DrafterTraits(model=self.header.drafter, is_label=is_label, depth=self.header.depth, own_signals=own)

    @property
    def has_table(self) -> bool:
        return True

    @property
    def spec(self) -> str:
        return spec_text(RECORDED, self._options) if self._options else self.name

    @property
    def cost(self) -> Cost:
        return FREE if self.header.free_drafter else self.method.cost

    @property
    def signals(self) -> Mapping[str, int]:
        return self.header.signals

    def _how_to_get(self, signal: str) -> str:
        if self.header.get("draft_vocabulary"):
            return "A smaller vocabulary changes every signal. Record it for real, with --draft-logits."
        if signal in ("top_probs", "top_ids"):
            return "Give --keep-top N to `simlab record`, or to a live run."
        if signal in USUAL_SIGNALS:
            return "`simlab record` stores it for a Hugging Face drafter."
        own = "For a signal of your own, give --signals FILE.py:NAME to `simlab record`, or to a live run."
        return f"{suggest(signal, self.signals)} {own}" if self.signals else own

    def estimates(self, setting: Setting) -> bool:
        return bool(self.header.get("guessed_drafts"))

    def caveats(self, settings: list[Setting]) -> list[str]:
        if not (guessed := self.header.get("guessed_drafts")):
            return []
        return [f"With the smaller vocabulary, {guessed:,} drafts are not known and count as wrong. It may do better."]

    def signal_columns(self, signal: str) -> list[str]:
        return form_of(self.header).signal_columns(signal)

    def columns(self, header: Header, signals: Iterable[str]) -> list[str]:
        of_signals = [column for name in signals for column in self.signal_columns(name)]
        return ["id", *form_of(header).token_columns, *of_signals]

    def signal(self, row_group: RowGroup, name: str) -> np.ndarray:
        columns = [row_group[column] for column in self.signal_columns(name)]
        for column in columns:
            if np.isnan(column.values).any():
                row = column.owner(int(np.isnan(column.values).argmax()))
                raise Unanswerable(f"{row_group.where(row)} lacks the signal '{name}' for some of its drafts.")
        return np.concatenate([column.values for column in columns])


def _known_vocab_size(name: str | None) -> int | None:
    """Infer a vocabulary's size for a trace that does not give it. Qwen2.5 pads its vocabulary further from 7B up."""
    if match := re.search(r"qwen2\.5-(?:[a-z]+-)?([\d.]*\d)b", (name or "").lower()):
        return 151_936 if match[1] in ("0.5", "1.5", "3") else 152_064
    return None


class RecordedDraftModel(RecordedDrafter):
    """With the option `rounds=llamacpp`, the first round drafts nothing, and a drafted EOS does not end a draft.

    That is the default where the header has "rounds_as": "llamacpp", as a recording of GGUF files does.
    """

    name = "autoregressive"
    method = DRAFT_MODEL
    _noun, _option_names = "draft model", ("rounds",)

    def __init__(self, header: Header, options: dict[str, str]) -> None:
        super().__init__(header, options)
        rounds = options.get("rounds", "llamacpp" if header.get("rounds_as") == "llamacpp" else "simlab")
        self._as_llamacpp = one_of("value of rounds", rounds, ("simlab", "llamacpp")) == "llamacpp"

    @cached_property
    def traits(self) -> DrafterTraits:
        header = self.header
        target = header.get("target_vocab_size") or _known_vocab_size(header.target)
        drafter = header.get("drafter_vocab_size") or _known_vocab_size(header.drafter)
        return super().traits._replace(
            vocab_sizes=(target, drafter) if isinstance(target, int) and isinstance(drafter, int) else None,
            sampled=header.sampled_drafts,
            right_by_position=True,
            drafts_first_token=not self._as_llamacpp,
            trees=header.trees,
        )

    def table(self, row_group: RowGroup, like: np.ndarray | None = None) -> DraftTable:
        """With `like`, each position is right or wrong, and goes on, as the position that it has there does."""
        output, draft, at, size = (row_group[name] for name in ("output", "draft", "branch_at", "branch_size"))
        tokens = np.concatenate([draft.values, row_group["branch_draft"].values])
        places = at.values + np.repeat(output.offsets[:-1], at.sizes)
        firsts, sizes = np.zeros((2, len(draft.values)), np.int64)
        firsts[places], sizes[places] = len(draft.values) + offsets_of(size.values)[:-1], size.values
        eos = [] if self._as_llamacpp else row_group.header.eos
        right = draft.values == output.values
        if like is not None:
            right, firsts, sizes = right[like], firsts[like], sizes[like]
            tokens[: len(like)] = np.where(right, output.values, draft.values[like])
        entries = spine_entries(tokens, right, output.offsets, firsts, sizes, eos)
        if self._as_llamacpp:
            entries[output.offsets[:-1, None], [KNOWN, MATCHED, CLOSED]] = 0, 0, 1
        return new_table(row_group, tokens)._replace(entries=entries, bounds=True)


class Diffusion(RecordedDrafter):
    name = "block"
    method = METHODS["diffusion"]

    def table(self, row_group: RowGroup) -> DraftTable:
        return proposal_table(row_group, PROPOSAL)._replace(block_size=self.header.block_size or 0)


class Absent(RecordedDrafter):
    name = "tokens"
    method = DRAFT_MODEL

    def refusal(self, setting: Setting) -> str | None:
        return "it holds no drafter. Use --drafter lookup:ngram=3, or `simlab record --completions` to add one."
