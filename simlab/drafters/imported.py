"""These drafters are known only from another program's counts, by position or by round."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from simlab.core.errors import number_of
from simlab.core.notes import Note
from simlab.drafters.base import Drafter, DrafterTraits
from simlab.drafters.methods import DRAFT_MODEL, FREE, METHODS, Cost, drafts_of, known_method
from simlab.drafters.recorded import RecordedDrafter
from simlab.drafters.table import CLOSED, ENDLESS, ENTRY_COLUMNS, KNOWN, MATCHED, NOTHING, DraftTable, new_table
from simlab.policies import Setting, Static
from simlab.policies.traits import is_plain, is_replayed
from simlab.traces import Header, RowGroup
from simlab.traces.forms import form_of


class Imported(RecordedDrafter):
    """An imported drafter's method is the one that the header names. Where the header names none, the user may."""

    def __init__(self, header: Header, options: dict[str, str]) -> None:
        super().__init__(header, options)
        self.method = known_method(header.method) or (METHODS["ngram"] if header.free_drafter else DRAFT_MODEL)

    @cached_property
    def traits(self) -> DrafterTraits:
        return super().traits._replace(has_tokens=False)

    @property
    def cost(self) -> Cost:
        return FREE if self.header.free_drafter or not self.method.cost.passes else Cost()

    def _how_to_get(self, signal: str) -> str:
        return Drafter._how_to_get(self, signal)


class Lengths(Imported):
    """A drafter whose accepted length is known from each position. A server's own also has its draft length there."""

    name = "lengths"

    def __init__(self, header: Header, options: dict[str, str]) -> None:
        super().__init__(header, options)
        self._served_k: int = header.get("served_k", 0)
        self._is_one_pass = bool(self._served_k) and self.method.drafts == "block"

    @cached_property
    def traits(self) -> DrafterTraits:
        return super().traits._replace(drafts_first_token=not self._served_k)

    @property
    def cost(self) -> Cost:
        if not self._served_k:
            return super().cost
        return self.method.cost._replace(width=(self._served_k + 1) * self._is_one_pass)

    def table(self, row_group: RowGroup) -> DraftTable:
        accepted = row_group["accepted"]
        entries = np.zeros((len(accepted.values), ENTRY_COLUMNS), np.int32)
        left = np.repeat(accepted.offsets[1:], accepted.sizes) - np.arange(len(entries))
        entries[:, MATCHED] = np.minimum(accepted.values, left)
        entries[:, KNOWN] = ENDLESS
        if self.header.depth:  # A count that reaches the depth may have gone further.
            cut_off = (accepted.values >= self.header.depth) & (accepted.values < left)
            entries[:, KNOWN] = np.where(cut_off, accepted.values, ENDLESS)
        if self._served_k:  # A draft that the drafter ended itself is no longer under a longer k.
            drafted = row_group["drafted"].values
            ended = drafted < self._served_k
            entries[ended, KNOWN], entries[ended, CLOSED] = drafted[ended], 1
        table = new_table(row_group, NOTHING)._replace(entries=entries, pass_rate=int(self.cost.passes))
        return table._replace(passes=np.ones(ENDLESS, np.int32), pass_rate=0) if self._is_one_pass else table

    def refusal(self, setting: Setting) -> str | None:
        if 0 < self._served_k < setting.values.get("k", 0) and self.header.method != DRAFT_MODEL.name:
            return (
                f"its server drafted {self._served_k} tokens. Start the server with a longer draft, and record again."
            )
        return super().refusal(setting)

    def how_to_deepen(self, depth: int) -> str:
        if self._served_k and self.header.method != DRAFT_MODEL.name:
            return f"start the server with drafts of {depth} tokens and record again"
        return super().how_to_deepen(depth)

    def _is_other_width(self, setting: Setting) -> bool:
        """Say whether an engine might draft other tokens under this setting than the server did."""
        may_be_one_pass = self._is_one_pass or (self._served_k and not known_method(self.header.method))
        return bool(may_be_one_pass) and not is_plain(setting) and setting.spec != Static(k=self._served_k).spec

    def estimates(self, setting: Setting) -> bool:
        return self._is_other_width(setting) or (bool(self.header.get("flipped")) and not is_plain(setting))

    def caveats(self, settings: list[Setting]) -> list[str]:
        notes: list[Note] = []
        if flipped := self.header.get("flipped"):
            text = (
                f"Asked again, the server chose another token than the output's at {number_of(flipped, 'position')}, "
                "as its arithmetic may at a near-tie. The counts there are filled in, so results are estimated."
            )
            notes.append(Note("flipped-tokens", text, self.spec))
        if self._served_k and not known_method(self.header.method):
            text = (
                "The server does not say which kind of drafter it runs. It is priced as a draft model, and lengths "
                f"other than its own, {self._served_k}, are estimated."
            )
            notes.append(Note("unknown-method", text, self.spec, step="`simlab record --method` says which it is."))
        elif any(map(self._is_other_width, settings)):
            text = (
                f"Lengths other than {self._served_k} cut the server's block. An engine narrows the block instead, "
                "which drafts other tokens, so they are estimated."
            )
            notes.append(Note("other-width", text, self.spec, step="Record a server at that length to be sure."))
        return [*notes]


HEAD_BIAS = 0.03  # A shorter length was underestimated by at most this share from EAGLE-3's logs (docs/accuracy.md).


class Logged(Imported):
    name = "rounds"

    @cached_property
    def traits(self) -> DrafterTraits:
        return super().traits._replace(is_log=True, right_by_position=True)  # The estimates assume the second.

    @property
    def signals(self) -> Mapping[str, int]:
        return {"confidence": 0}

    def columns(self, header: Header, signals: Iterable[str]) -> list[str]:
        return form_of(header).request_columns + ["extra" for _ in signals]  # That column holds the log's one signal.

    def caveats(self, settings: list[Setting]) -> list[str]:
        notes = []
        if not all(map(is_replayed, settings)):
            notes.append(
                "'recorded' gives the log's own figures, uncut: any tokens that it counts after an EOS or past the "
                "budget are included."
            )
        if self.header.drafts_assumed:
            notes.append(
                "The log lacks draft lengths. Each draft is taken to be as long as the longest that was accepted."
            )
        return notes + (self._what_if_caveats() if any(map(is_replayed, settings)) else [])

    def _what_if_caveats(self) -> list[str]:
        drafting, longest = drafts_of(self.header.method), self.header.get("longest_draft")
        opening = "A log shows one run, so other policies are estimated"
        if drafting == "model":
            return [f"{opening}, with a 95% interval."]
        if drafting == "copy":
            return [
                f"{opening}. What an n-gram drafter offers depends on where its round began, and the steps with no "
                "draft may not be logged in their places, so the error may be larger than the interval. With the "
                "output's token ids, --drafter lookup is exact."
            ]
        if drafting not in ("chain", "block"):
            text = (
                f"{opening}, with a 95% interval. The estimate assumes an autoregressive drafter; for a head, or a "
                "diffusion, tree or n-gram drafter, its error may be larger than the interval."
            )
            return [Note("drafter", text, self.spec, step="`simlab import --method` says which it is.")]
        notes = [
            f"{opening}. A head's tokens and confidences depend on where its round began, which the estimate leaves "
            f"out. The range allows {HEAD_BIAS:.0%} for that, and is a guide, not a confidence interval."
        ]
        if drafting == "block":
            notes.append(
                "Each what-if cuts the logged block, so it drafts no more than the log did, and pays one pass. An "
                "engine that narrows the block instead drafts other tokens."
            )
        elif longest:
            notes.append(
                f"This run never drafted past {longest} tokens. Longer drafts tend to be overestimated, and the low "
                "end of their range accepts nothing past that depth."
            )
        return notes
