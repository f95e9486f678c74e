"""A running server's tokenizer and chat template, with the interface that `simlab.core.tokens` uses."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from simlab.core.chat_format import ChatFormat
from simlab.core.chats import MARK, Message
from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.core.notes import listening
from simlab.core.tokens import text_pieces, token_texts
from simlab.engines.remote.client import Rejected
from simlab.engines.remote.server import LlamaCppServer, RemoteServer

_QUESTION = {"role": "user", "content": "Hello."}
_SPECIAL = re.compile(r"<[^\s>]+>|\[/?[A-Z_]+\]")  # No server lists its special tokens, but they look like this.
_SAMPLE = "The 12 quick brown foxes' naïve plan:\n\n    def jump(x): return x**2  # 你好"


class RemoteTokenizer:
    """`files` names a model whose tokenizer's files are read here, for a server that cannot tokenize."""

    pad_token_id = None

    def __init__(self, server: RemoteServer, files: PathLike | None = None) -> None:
        if files is None and not server.takes_ids:
            raise SimlabError(
                f"{server.url} does not tokenize, and a trace needs token ids. Give the model's Hugging Face name or "
                "folder as --tokenizer. Its weights are not read."
            )
        with listening(lambda note: None):  # Its notes are about saved chats.
            self._source = server if files is None else ChatFormat(files)
        self.server, self.tokenizer = server, self
        self.name, self.vocab_size = server.name, server.vocab_size or 2**31
        self._decoded = functools.lru_cache(4096)(self._source.detokenize)
        self._last_chat: tuple[str, list[int]] | None = None
        self._texts: dict[int, str] = {}

    def __len__(self) -> int:
        return self.vocab_size

    @functools.cached_property
    def chat_template(self) -> str | bool | None:
        """The template's text, or else whether there is one."""
        if isinstance(self._source, ChatFormat):
            return self._source.template
        if isinstance(self._source, LlamaCppServer):
            return str(self._source.props.get("chat_template") or "")
        try:
            return bool(self._source.tokenize_chat([_QUESTION]))
        except Rejected as error:
            if error.status != 400:
                raise
            return False

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self._last_chat and self._last_chat[0] == text:  # Text may not tokenize back to the ids that it came from.
            return self._last_chat[1]
        return self._source.tokenize(text, add_special_tokens)

    def decode(self, ids: Sequence[int], clean_up_tokenization_spaces: bool = False) -> str:
        return self._decoded(tuple(ids)) if ids else ""

    def apply_chat_template(
        self, messages: list[Message], tokenize: bool, add_generation_prompt: bool, **arguments: Any
    ) -> str:
        ids = self._source.tokenize_chat(messages, add_generation_prompt, **arguments)
        self._last_chat = self.decode(ids), ids
        return self._last_chat[0]

    @functools.cached_property
    def _short_chat(self) -> list[int]:
        answer = {"role": "assistant", "content": MARK}
        return self._source.tokenize_chat([_QUESTION, answer], False) if self.chat_template else self.encode("a")

    @functools.cached_property
    def added_tokens_decoder(self) -> dict[int, Any]:
        """The special tokens that the server puts around a chat or a text."""
        texts = self.texts([*self._short_chat, *self.eos]).items()
        return {id_: SimpleNamespace(content=text, special=True) for id_, text in texts if _SPECIAL.search(text)}

    @functools.cached_property
    def eos(self) -> list[int]:
        """The tokens that end an answer, as far as they can be told without running the model."""
        if isinstance(self._source, ChatFormat):
            return self._source.eos
        if isinstance(self._source, LlamaCppServer):
            text = str(self._source.props.get("eos_token") or "")
            return self.encode(text, add_special_tokens=False)[-1:] if text else []
        if not self.chat_template:
            return []
        texts, tail, is_answered = self.texts(self._short_chat), "", False
        for token in self._short_chat:
            if is_answered and _SPECIAL.search(texts[token]):
                return [token]
            tail = tail[-len(MARK) :] + texts[token]
            is_answered = is_answered or MARK in tail
        return []

    def texts(self, ids: Iterable[int]) -> dict[int, str]:
        """Return each token's text. The new ones are decoded in one request, with a rare word between them."""
        wanted = sorted({*ids})
        if new := [token for token in wanted if token not in self._texts and token < self.vocab_size]:
            gap, skip = self._gap, len(self.decode(self._gap))
            word = self.decode(gap * 2)[skip:]
            joined = self.decode(gap + [token for one in new for token in (one, *gap)])[skip:]
            parts = joined.split(word) if word else []
            self._texts |= dict(zip(new, parts)) if len(parts) == len(new) + 1 else token_texts(self, new)
        return {token: self._texts.get(token, "") for token in wanted}

    @functools.cached_property
    def _gap(self) -> list[int]:
        return self.encode("zqj", add_special_tokens=False)

    def pieces(self, output: list[int]) -> list[str]:
        """Return the text that each token adds. Only the tokens that split a character need further requests."""
        texts, pieces = self.texts(output), []
        for is_split, run in itertools.groupby(output, lambda token: "\ufffd" in texts[token]):
            tokens = list(run)
            pieces += text_pieces(self, self._gap, tokens) if is_split else [texts[token] for token in tokens]
        return pieces

    def check_same(self, drafter: Any, name: str) -> None:
        """Refuse a drafter whose tokenizer gives a sample of text other ids than this one does."""
        ours, theirs = (one.encode(_SAMPLE, add_special_tokens=False) for one in (self, drafter))
        if ours != theirs:
            raise SimlabError(
                f"'{self.name}' and '{name}' have different tokenizers. Use a drafter from the target's family."
            )
