"""The ways of drafting that simlab knows, and what engines, tables and users call them."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from simlab.core.errors import public
from simlab.core.registry import Registry


class Cost(NamedTuple):
    """Which of a profile's drafter costs are paid."""

    passes: bool = True  # The drafter pays `draft_ms` for each pass.
    catches_up: bool = True  # It reads the prompt and the accepted tokens in passes of their own.
    reads_accepted: bool = False  # As a head does, it catches up on every accepted token, at `backlog_ms` each.
    width: int = 0  # It drafts a block of this width in one pass.
    token_ms: float | None = 0.0  # The drafter itself states this time for each drafted token. None is unknown.

    def for_trees(self) -> "Cost":
        """Return the cost of growing trees. A tree's rows are thrown away, so the accepted tokens are read again."""
        return self._replace(reads_accepted=True)


FREE = Cost(passes=False, catches_up=False)


@public
@dataclass(frozen=True)
class Method:
    """A way of drafting, as `--method` and a trace's header name it, with the facts that need no recording."""

    name: str
    cost: Cost = Cost()
    # Each engine that runs the method has its own name for it.
    engine_names: Mapping[str, str] = field(default_factory=dict, hash=False)
    has_model: bool = True  # An engine's settings name a model for this method.
    # This shapes advice. It is "model" (a model of its own), "chain" (a head, a token a pass), "block" (a head, in
    # one pass) or "copy" (from earlier text).
    drafts: str | None = None
    usual_engine: str | None = None  # Advice assumes this engine's costs where nothing names an engine.


def _head(name: str, drafts: str, engine_names: dict[str, str], **facts: Any) -> Method:
    return Method(name, Cost(reads_accepted=True), engine_names, drafts=drafts, **facts)


def _copier(name: str, engine_names: dict[str, str]) -> Method:
    return Method(name, FREE, engine_names, has_model=False, drafts="copy")


DRAFT_MODEL = Method(
    "draft_model",
    engine_names={
        "transformers": "assistant_model",
        "llamacpp": "draft-simple",
        "vllm": "draft_model",
        "sglang": "STANDALONE",
        "mlx": "draft-model",
    },
    drafts="model",
)
_BUILT_IN = (
    DRAFT_MODEL,
    _copier("ngram", {"transformers": "prompt_lookup", "vllm": "ngram", "sglang": "NGRAM"}),
    _head("eagle3", "chain", {"llamacpp": "draft-eagle3", "vllm": "eagle3", "sglang": "EAGLE3"}, usual_engine="vllm"),
    _head("eagle", "chain", {"vllm": "eagle", "sglang": "EAGLE"}, usual_engine="vllm"),
    _head("mtp", "chain", {"llamacpp": "draft-mtp", "vllm": "mtp", "sglang": "NEXTN"}, has_model=False),
    _head("dflash", "block", {"llamacpp": "draft-dflash", "vllm": "dflash", "sglang": "DFLASH"}),
    _head("dflash2", "block", {"llamacpp": "draft-dflash2", "vllm": "dflash", "sglang": "DFLASH"}),
    _head("dspark", "block", {"llamacpp": "draft-dspark", "vllm": "dspark", "sglang": "DSPARK"}),
    _copier("suffix", {"vllm": "suffix"}),
    *(
        _copier(name, {"llamacpp": name})
        for name in ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
    ),
    Method("diffusion", Cost(catches_up=False)),  # Its prefill is among its passes.
)
METHODS: Registry[Method] = Registry("method", {method.name: method for method in _BUILT_IN})

_SPELLINGS = {
    r"eagle[-_ ]?3": "eagle3",
    r"mtp|nextn": "mtp",
    r"eagle(?:[-_]?2)?": "eagle",
    r"dflash[-_]?2": "dflash2",
    r"dflash": "dflash",
    r"dspark": "dspark",
    r"suffix": "suffix",
    r"n[-_]?gram[-_ ](?:simple|mod|cache|map[-_]k(?:4v)?)": None,  # llama.cpp's methods keep their own names.
    r"n[-_]?gram|lookup": "ngram",
    r"draft[-_ ](?:model|simple)|standalone|^draft$": "draft_model",
}


def find_method(text: str) -> tuple[str | None, str]:
    """Return the method that a text names, if any, and the rest of the text."""
    text = unicodedata.normalize("NFKC", text).lower().strip()  # Full-width letters become plain ones.
    for pattern, name in _SPELLINGS.items():
        if match := re.search(rf"(?<![a-z])(?:{pattern})", text):
            llamacpp_name = "ngram-" + re.sub("[_ ]", "-", match[0].partition("gram")[2][1:])
            return name or llamacpp_name, f"{text[: match.start()]} {text[match.end() :]}"
    return None, text


def method_name(logged: str) -> str:
    """Return simlab's name for a method that an engine logs. An unknown method keeps the engine's name."""
    return find_method(logged)[0] or logged.lower()


def known_method(name: str | None) -> Method | None:
    """Return the method of this name, or None if a run names no method or an unknown one."""
    return METHODS.get(name or "")


def named_method(text: str) -> Method | None:
    """Return the method that is called so, by simlab or by an engine."""
    name, rest = find_method(text)
    return known_method(text.lower()) or (known_method(name) if rest.strip(" -_") in ("", "draft") else None)


def drafts_of(name: str | None) -> str | None:
    return method.drafts if (method := known_method(name)) else None


def may_skip_steps(name: str | None) -> bool:
    """Say whether this method drafts only where it finds a match."""
    return drafts_of(name) == "copy"
