"""The options that say how prompts are read and completed, which every way of recording shares with `tune`."""

import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from simlab.core.limits import MAX_REQUEST_TOKENS, check_range, check_sampling
from simlab.core.prompts import Prompt, Prompts, read_prompts
from simlab.core.tokens import PromptEncoder, TemplateArguments, Tokenized

_USUAL_NEW_TOKENS = 256
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Workload:
    max_new_tokens: int | None = None  # With None, saved outputs keep their length, and new ones get the usual one.
    field: str | None = None
    template: str | None = None
    limit: int | None = None
    chat: bool | None = None
    chat_template_kwargs: TemplateArguments = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("--max-new-tokens", self.budget, 1, MAX_REQUEST_TOKENS)
        check_sampling(self.temperature, self.top_p, self.top_k, self.seed)

    @property
    def budget(self) -> int:
        """The most tokens that the target generates for a prompt."""
        return _USUAL_NEW_TOKENS if self.max_new_tokens is None else self.max_new_tokens

    @property
    def encoding(self) -> dict[str, Any]:
        return {"chat": self.chat, "chat_template_kwargs": self.chat_template_kwargs}

    @property
    def sampling(self) -> dict[str, Any]:
        names = ("temperature", "top_p", "top_k", "seed") if self.temperature else ()
        return {name: getattr(self, name) for name in names}

    def read(self, prompts: Prompts) -> list[Prompt]:
        return read_prompts(prompts, field=self.field, template=self.template, limit=self.limit)

    def encoder(self, model: Tokenized) -> PromptEncoder:
        return PromptEncoder(model, **self.encoding)

    def request_fields(self, request_id: str) -> dict[str, Any]:
        """Return a request's sampling fields. Each request has a separate seed, so that resuming changes nothing."""
        per_request = {"seed": (self.seed + zlib.crc32(request_id.encode())) % 2**31, "min_p": 0}
        return self.sampling | per_request if self.temperature else {}


def takes_workload(function: _Function) -> _Function:
    """Show the fields of `Workload` in the signature of a function that takes them as its last `**options`.

    Python's help, the command line and the check for misspelt options all read that signature.
    """
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    fields = inspect.signature(Workload).parameters.values()
    shared = [field.replace(kind=field.KEYWORD_ONLY) for field in fields if field.name not in signature.parameters]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *shared])
    return function
