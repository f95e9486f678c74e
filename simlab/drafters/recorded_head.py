"""The head that a trace holds, at one of its widths."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from simlab.core.errors import SimlabError, one_of
from simlab.core.records import count
from simlab.drafters.base import DrafterTraits
from simlab.drafters.methods import METHODS, Cost, Method
from simlab.drafters.recorded import RecordedDrafter
from simlab.drafters.table import CLOSED, KNOWN, MATCHED, DraftTable, proposal_table
from simlab.policies import Setting
from simlab.traces import Header, RowGroup
from simlab.traces.forms.proposals import HeadForm, proposal_columns

_UNNAMED = Method("head")
_LACKED_BY = {"dspark-gated": ("llamacpp", "vllm"), "dspark-rnn": ("llamacpp", "vllm")}


def head_methods() -> dict[str, Method]:
    return {name: method for name, method in METHODS.items() if method.drafts in ("chain", "block")}


def _method(header: Header, widths: list[int]) -> Method:
    """Return the header's method, and check `widths` against it: an engine narrows a block, but cuts a chain."""
    known = head_methods()
    method = known.get(str(header.get("variant")).lower()) or known.get(str(header.method).lower()) or _UNNAMED
    if method.drafts == "block" and not widths:
        raise SimlabError(
            f"The trace's method, {method.name}, drafts a block in one pass, so its header needs the block's width, "
            'the anchor included. Add it, as in "widths": [8].'
        )
    if method.drafts == "chain" and widths:
        raise SimlabError(
            f"The trace's method, {method.name}, drafts one token a pass, so it has no width. Take 'widths' out of its "
            "header, or correct its 'method'."
        )
    return method


class RecordedHead(RecordedDrafter):
    """A recorded head, whose options are `width`, `cut_on` and `past_eos`.

    `cut_on` is a signal that policies read as `confidence`, with a `top10_mass` of 1. With `past_eos=1`, a drafted EOS
    does not end a draft.
    """

    name = _noun = "head"
    _option_names = ("width", "cut_on", "past_eos")

    def __init__(self, header: Header, options: dict[str, str]) -> None:
        super().__init__(header, options)
        self._form, self._variant = HeadForm(header), str(header.get("variant"))
        self._widest = max(self._form.widths, default=0)
        self.method = _method(header, self._form.widths)
        self._cut_on = options.get("cut_on")
        self._past_eos = one_of("value of past_eos", options.get("past_eos", "0"), ("0", "1")) == "1"
        self.width = self._width(options["width"]) if "width" in options else next(iter(self._form.widths), 0)
        # A causal block's draft is a prefix of any wider one's.
        self._prefix = self._form.prefix(self.width if self.width in self._form.widths else self._widest)

    @property
    def _widths(self) -> list[int]:
        """The widths that the recording can answer."""
        if self.header.get("causal_block"):
            return [width for width in range(self._widest, 0, -1) if self._form.block_tokens(width)]
        return self._form.widths

    def _width(self, text: str) -> int:
        width = count(text, "width", "--drafter recorded")
        if not self._widths:
            raise SimlabError("This head drafts one token a pass, so it has no width. A policy's k sets its length.")
        if width not in self._widths:
            raise SimlabError(
                f"The trace holds the widths {', '.join(map(str, self._form.widths))}, and a block of {width} drafts "
                f"other tokens than those do. Record again with --block-size {width}."
            )
        return width

    @property
    def cost(self) -> Cost:
        return Cost(reads_accepted=True, width=self.width)

    @cached_property
    def traits(self) -> DrafterTraits:
        length = self._form.block_tokens(self.width) if self.width else None
        return super().traits._replace(
            depth=min(filter(None, (self.header.depth, length)), default=None),
            engine_length=length,
            sampled=self.header.sampled_drafts,
            drafts_first_token=False,
            trees=None if self.width else self.header.trees,
        )

    @property
    def signals(self) -> Mapping[str, int]:
        signals = self.header.signals
        if self._cut_on is None:
            return signals
        replaced = {"confidence": 0, "top10_mass": 0}
        if signals.get(self._cut_on) == 0:
            return signals | replaced
        return {name: size for name, size in signals.items() if name not in replaced}

    def _how_to_get(self, signal: str) -> str:
        if self._cut_on and signal in ("confidence", "top10_mass"):
            return f"cut_on names '{self._cut_on}', which is not among its signals: {', '.join(self.header.signals)}."
        return super()._how_to_get(signal)

    def signal_columns(self, signal: str) -> list[str]:
        replaced = self._cut_on and signal in ("confidence", "top10_mass")
        return [f"{self._prefix}{self._cut_on if replaced else signal}"]

    def columns(self, header: Header, signals: Iterable[str]) -> list[str]:
        named = dict.fromkeys(column for name in signals for column in self.signal_columns(name))
        return [*self._form.request_columns, *proposal_columns(self._prefix), *named]

    def signal(self, row_group: RowGroup, name: str) -> np.ndarray:
        values = super().signal(row_group, name)
        return np.ones_like(values) if self._cut_on and name == "top10_mass" else values

    def table(self, row_group: RowGroup) -> DraftTable:
        table = proposal_table(row_group, self._prefix, self._past_eos)
        entries = table.entries
        entries[table.offsets[:-1], CLOSED] = 1  # The first token comes from the prefill.
        if length := self.traits.engine_length:
            entries[entries[:, KNOWN] >= length, CLOSED] = 1
            entries[:, [KNOWN, MATCHED]] = np.minimum(entries[:, [KNOWN, MATCHED]], length)
            return table._replace(cap=length)
        return table._replace(pass_rate=1)

    def caveats(self, settings: list[Setting]) -> list[str]:
        if not (length := self.traits.engine_length):
            return super().caveats(settings)
        notes, caps = (
            super().caveats(settings),
            (setting.values.get("k", setting.values.get("max")) for setting in settings),
        )
        if not self.header.get("causal_block") and any(cap and cap < length for cap in caps):
            held = [width for width in self._form.widths if width < self.width]
            fix = f"give --drafter recorded:width={' or '.join(map(str, held))}" if held else "use a lower --block-size"
            notes.append(
                f"Lengths below {length} cut the draft of a block of width {self.width}. An engine's draft length "
                f"narrows the block instead, which drafts other tokens. For that, {fix}."
            )
        if any(setting.values.get("k", 0) > length for setting in settings):
            notes.append(
                f"A block of width {self.width} drafts {length} tokens, and no more under a longer k. "
                "An engine's draft length widens the block instead. For that, use a higher --block-size."
            )
        return notes

    def at_each_width(self, cut_on: str | None) -> dict[int, str]:
        """Return the head's spec at each width that it may take. `cut_on` applies unless its spec names a signal."""
        options = {"cut_on": self._cut_on or cut_on, "past_eos": int(self._past_eos)}
        others = "".join(f",{key}={value}" for key, value in options.items() if value)
        widths = [self.width] if "width" in self._options else self._widths
        return {width: f"recorded:width={width}{others}" for width in widths}

    def engine_options(self, engine: str) -> dict[str, Any]:
        if engine in _LACKED_BY.get(self._variant, ()):
            raise SimlabError(f"{engine} runs only DSpark's vanilla Markov head, and this one is {self._variant}.")
        return {}
