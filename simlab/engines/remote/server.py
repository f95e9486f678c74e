"""Finds which engine and model a URL serves, and gives every engine's tokenizer and completions one interface.

SGLang's fields were read in its source (1.0.1), and not run. The others' were run.
"""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple
from urllib.parse import unquote

from simlab.core.chats import Message
from simlab.core.errors import SimlabError, one_of
from simlab.core.limits import MAX_DRAFT_TOKENS, MAX_REPLY_FIGURE, MAX_SURPLUS_TOKENS
from simlab.drafters.methods import method_name
from simlab.engines.remote.client import Client, Rejected
from simlab.engines.sglang.logs import named_drafter

ServerPrompt = Sequence[int] | str | list[Message]
_DRAFT_COUNTS = ("draft_n", "draft_n_accepted")
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # A model may set defaults.


class Reply(NamedTuple):
    """A completion, or one chunk of a streamed one."""

    tokens: list[int]  # These are the new ids. The list is empty where the server gives text alone.
    finish: str | None  # This is "stop" after an EOS, "length" at the budget, and None within a stream.
    fields: dict[str, Any]  # This is all that the server sent.


class OwnDrafter(NamedTuple):
    """What a server says of its own drafter."""

    speculates: bool | None
    method: str | None = None
    model: str = ""
    k: int | None = None


class RequestTiming(NamedTuple):
    """llama-server's totals of a request so far. `decode_ms` covers all but the first token, which is the prefill's."""

    tokens: int
    drafted: int
    accepted: int
    decode_ms: float


def found(value: Any, *keys: str | int) -> Any:
    """Return what lies under these keys of a reply, or None if nothing does."""
    try:
        for key in keys:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        return None
    return value


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


class RemoteServer:
    """A server with only OpenAI's interface, which takes text. Each subclass adds what its engine offers.

    `card` is the model's entry in /v1/models.
    """

    engine: ClassVar[str] = "openai"
    takes_ids: ClassVar[bool] = False  # If true, a prompt may be token ids, and the server can tokenize.

    def __init__(self, client: Client, card: dict[str, Any]) -> None:
        self.client, self.url = client, client.url
        self.model: str = card["id"]  # Requests name the model thus.
        self.name = str(card.get("root") or card["id"])  # The server loaded it from here.
        self.context_tokens = self.count(card, "max_model_len", default=0) or None
        self.vocab_size: int | None = None
        self.slots: int | None = None  # The server runs this many requests at once, where it says so.

    def field(self, reply: Any, kind: Any, *keys: str | int) -> Any:
        """Return the value of this type under these keys of a reply. Refuse a reply that lacks it."""
        if not isinstance(value := found(reply, *keys), kind):
            raise self.lacks(*keys)
        return value

    def figure(self, reply: Any, *keys: str | int, default: float | None = None) -> float:
        """Return the time or the amount under these keys. Without a `default`, the reply must have one."""
        value: Any = default if (given := found(reply, *keys)) is None else given
        if type(value) not in (int, float) or not 0 <= value <= MAX_REPLY_FIGURE:
            raise self.lacks(*keys)
        return value

    def count(self, reply: Any, *keys: str | int, default: int | None = None) -> int:
        """Return the whole number under these keys, as `figure` does."""
        if (value := self.figure(reply, *keys, default=default)) % 1:
            raise self.lacks(*keys)
        return int(value)

    def draft_length(self, k: float) -> int:
        """Return a draft length that the server has shown, unless it is none that simlab can replay."""
        if not 1 <= k <= MAX_DRAFT_TOKENS:
            raise SimlabError(f"{self.url} shows drafts of {k:g} tokens. simlab takes 1 to {MAX_DRAFT_TOKENS:,}.")
        return int(k)

    def lacks(self, *keys: str | int) -> SimlabError:
        return SimlabError(
            f"A reply from {self.url} has no usable '{'.'.join(map(str, keys))}'. The server may be too old, or a "
            "proxy may have changed the reply."
        )

    def ids(self, reply: Any, *keys: str | int) -> list[int]:
        if not all(type(token) is int and 0 <= token < 2**31 for token in self.field(reply, list, *keys)):
            raise self.lacks(*keys)
        return found(reply, *keys)

    @property
    def version(self) -> str | None:
        return None

    def _optional(self, path: str) -> Any:
        """Return a page that a server, or a proxy in front of it, may withhold."""
        with contextlib.suppress(Rejected):
            return self.client.get(path)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        reply = self.client.post("/tokenize", model=self.model, prompt=text, add_special_tokens=add_special_tokens)
        return self.ids(reply, "tokens")

    def tokenize_chat(self, messages: list[Message], prompting: bool = True, **arguments: Any) -> list[int]:
        """Return a chat's ids under the server's template. `prompting` opens an answer after the messages."""
        body = {"messages": messages, "add_generation_prompt": prompting, "chat_template_kwargs": arguments}
        return self.ids(self.client.post("/tokenize", model=self.model, **body), "tokens")

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.field(self.client.post("/detokenize", model=self.model, tokens=list(ids)), str, "prompt")

    def _request(self, prompt: Any, tokens: int, cached: bool, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        body = {"model": self.model, "max_tokens": tokens, "temperature": 0}
        # OpenAI's interface lacks these, so they are sent only where they ask for something.
        body |= {key: value for key, value in sampling.items() if value or key not in ("ignore_eos", "top_k", "min_p")}
        if isinstance(prompt[0], dict):
            return "/v1/chat/completions", body | {"messages": prompt}
        return "/v1/completions", body | {"prompt": prompt}

    def _reply(self, fields: Any) -> Reply:
        finish = found(fields, "choices", 0, "finish_reason")
        return Reply([], "stop" if finish == "tool_calls" else finish, fields)

    def _body(
        self, prompt: ServerPrompt, tokens: int, cached: bool, fields: dict[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        names = ("temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos")
        sampling = {name: fields.pop(name) for name in names if name in fields}
        path, body = self._request(prompt if isinstance(prompt, str) else list(prompt), tokens, cached, sampling)
        return path, body | fields

    def complete(self, prompt: ServerPrompt, tokens: int, cached: bool = True, **fields: Any) -> Reply:
        """Return up to `tokens` more tokens, greedily unless `fields` say otherwise.

        Without `cached`, the server reads the whole prompt afresh, if it can be told to. Every engine gets the fields
        temperature, top_p, top_k, min_p, seed and ignore_eos in its own form. Other fields are sent as they are.
        """
        path, body = self._body(prompt, tokens, cached, fields)
        reply = self._reply(self.client.post(path, **body))
        if reply.finish not in ("stop", "length") or (self.takes_ids and not reply.tokens):
            raise SimlabError(f"{self.url} broke off a completion, or its reply has no tokens or no 'finish_reason'.")
        if len(reply.tokens) > tokens + MAX_SURPLUS_TOKENS:
            raise SimlabError(f"{self.url} was asked for {tokens:,} tokens, and gave {len(reply.tokens):,}.")
        return reply

    def stream(self, prompt: ServerPrompt, tokens: int, cached: bool = True, **fields: Any) -> Iterator[Reply]:
        """Yield each chunk of a completion as it comes. The arguments are those of `complete`."""
        (path, body), finish = self._body(prompt, tokens, cached, fields), None
        for event in filter(None, self.client.events(path, **body, stream=True)):  # llama-server may send a null.
            yield (chunk := self._reply(event))
            finish = chunk.finish or finish
        if finish not in ("stop", "length"):
            raise self.client.broken_off()


class MlxServer(RemoteServer):
    """mlx-lm takes text, and gives the ids of a whole completion but not of a stream. It has no `ignore_eos`."""

    engine = "mlx"

    def __init__(self, client: Client, card: dict[str, Any]) -> None:
        super().__init__(client, card)
        self.model = "default_model"  # Any other name would make the server load that model.

    def _request(self, prompt: Any, tokens: int, cached: bool, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        path, body = super()._request(prompt, tokens, cached, sampling)
        return path, body | sampling | {"logprobs": True}

    def _reply(self, fields: Any) -> Reply:
        keys = "choices", 0, "logprobs", "content"
        entries = self.field(fields, list, *keys) if found(fields, *keys) else ()
        tokens = self.ids({"id": [found(entry, "id") for entry in entries]}, "id")
        return super()._reply(fields)._replace(tokens=tokens)


class VllmServer(RemoteServer):
    engine, takes_ids = "vllm", True

    @property
    def version(self) -> str | None:
        return _text(found(self._optional("/version"), "version"))

    def _request(self, prompt: Any, tokens: int, cached: bool, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        path, body = super()._request(prompt, tokens, cached, sampling)
        salt = {} if cached else {"cache_salt": secrets.token_hex(8)}
        return path, body | sampling | _NO_PENALTIES | salt | {"return_token_ids": True}

    def _reply(self, fields: Any) -> Reply:
        has_only_totals = found(fields, "choices") == []  # A stream's last chunk may be such.
        tokens = [] if has_only_totals else self.ids(fields, "choices", 0, "token_ids")
        return super()._reply(fields)._replace(tokens=tokens)


class SglangServer(RemoteServer):
    engine, takes_ids = "sglang", True

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that the server was started with, if it shows them."""
        settings = self._optional("/server_info") or self._optional("/get_server_info")
        return settings if isinstance(settings, dict) else {}

    @property
    def version(self) -> str | None:
        return _text(self.settings.get("version"))

    def own_drafter(self, otherwise: str) -> OwnDrafter:
        """Return the drafter that the server's settings show. `otherwise` says what fails if it has no one length."""
        if not (settings := self.settings) or not (algorithm := settings.get("speculative_algorithm")):
            return OwnDrafter(False if settings else None)
        if self.count(settings, "speculative_eagle_topk", default=1) > 1 or settings.get("speculative_adaptive"):
            raise SimlabError(
                f"{self.url} drafts trees, or changes its draft length, so {otherwise}. Start it with "
                "--speculative-eagle-topk 1, and without --speculative-adaptive."
            )
        path = _text(settings.get("speculative_draft_model_path")) or ""
        method, model = named_drafter(str(algorithm), path, settings.get("model_path"))
        k = self.draft_length(self.count(settings, "speculative_num_draft_tokens") - 1)
        return OwnDrafter(True, method, model or "", k)

    def detokenize(self, ids: Sequence[int]) -> str:
        reply = self.client.post("/detokenize", model=self.model, tokens=list(ids), skip_special_tokens=False)
        return self.field(reply, str, "text")

    def _request(self, prompt: Any, tokens: int, cached: bool, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        params = {"max_new_tokens": tokens, "temperature": 0, "no_stop_trim": True} | _NO_PENALTIES | sampling
        params["top_k"] = params.get("top_k") or -1
        if "seed" in params:
            params["sampling_seed"] = params.pop("seed")
        salt = {} if cached else {"extra_key": secrets.token_hex(8)}
        return "/generate", {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": params,
        } | salt

    def _reply(self, fields: Any) -> Reply:
        return Reply(self.ids(fields, "output_ids"), found(fields, "meta_info", "finish_reason", "type"), fields)

    def stream(self, prompt: ServerPrompt, tokens: int, cached: bool = True, **fields: Any) -> Iterator[Reply]:
        """A chunk holds all the ids so far, or only the new ones, as the server's flags decide."""
        before = 0
        for chunk in super().stream(prompt, tokens, cached, **fields):
            total = self.count(chunk.fields, "meta_info", "completion_tokens")
            yield chunk._replace(tokens=chunk.tokens[len(chunk.tokens) - (total - before) :])
            before = total


class LlamaCppServer(RemoteServer):
    """llama-server. Its stream has no chunk for a token that ends within a character, so it lacks that id."""

    engine, takes_ids = "llamacpp", True

    def __init__(self, client: Client, card: dict[str, Any]) -> None:
        super().__init__(client, card)
        self.props = client.get("/props")
        self.context_tokens = self.count(self.props, "default_generation_settings", "n_ctx")
        self.vocab_size = self.count(card, "meta", "n_vocab", default=0) or None
        self.slots = self.count(self.props, "total_slots", default=0) or None

    def timing(self, reply: Reply) -> RequestTiming:
        drafted, accepted = (self.count(reply.fields, "timings", key, default=0) for key in _DRAFT_COUNTS)
        tokens = self.count(reply.fields, "timings", "predicted_n")
        return RequestTiming(tokens, drafted, accepted, self.figure(reply.fields, "timings", "predicted_ms"))

    def methods(self, reply: Any) -> list[str]:
        """Return the methods of the server's drafters, which only a completion names."""
        listed = str(found(reply, "generation_settings", "speculative.types") or "").split(",")
        return [method_name(name) for name in dict.fromkeys(listed) if name not in ("", "none")]

    @property
    def version(self) -> str | None:
        return _text(found(self.props, "build_info"))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        reply = self.client.post("/tokenize", content=text, add_special=add_special_tokens, parse_special=True)
        return self.ids(reply, "tokens")

    def tokenize_chat(self, messages: list[Message], prompting: bool = True, **arguments: Any) -> list[int]:
        """Special tokens are added, since the server leaves the model's first token out of a template's text."""
        body = {"messages": messages, "add_generation_prompt": prompting, "chat_template_kwargs": arguments}
        return self.tokenize(self.field(self.client.post("/apply-template", **body), str, "prompt"))

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.field(self.client.post("/detokenize", tokens=list(ids)), str, "content")

    def _request(self, prompt: Any, tokens: int, cached: bool, sampling: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "cache_prompt": cached, "return_tokens": True}
        return "/completion", body | sampling

    def _reply(self, fields: Any) -> Reply:
        finish = "stop" if found(fields, "stop_type") == "eos" else "length" if found(fields, "stop") else None
        return Reply(self.ids(fields, "tokens"), finish, fields)

    def stream(self, prompt: ServerPrompt, tokens: int, cached: bool = True, **fields: Any) -> Iterator[Reply]:
        """Each chunk has the request's running totals under "timings"."""
        return super().stream(prompt, tokens, cached, **{"timings_per_token": True} | fields)


def connect(url: str, api_key_env: str | None = None, in_flight: int = 8) -> RemoteServer:
    """Return the server at `url`. Where it has several models, the URL ends in #NAME to choose one."""
    address, _, chosen = url.partition("#")
    return identify(Client(address, api_key_env, in_flight), chosen)


def identify(client: Client, chosen: str = "") -> RemoteServer:
    """Return the server that `client` calls. `chosen` names one of its models."""
    cards = found(client.get("/v1/models"), "data")
    if not isinstance(cards, list) or not all(isinstance(found(card, "id"), str) for card in cards):
        raise SimlabError(f"{client.url}/v1/models lists no models. Give the base address of an OpenAI-style server.")
    # mlx-lm names no owner. It lists every model on its disk, and last its own, if that was given as a folder.
    if all(card.keys() == {"id", "object", "created"} for card in cards):
        with contextlib.suppress(SimlabError):
            if client.get("/health") == {"status": "ok"}:
                folders = [card["id"] for card in cards if card["id"].startswith("/")]
                return MlxServer(client, {"id": unquote(chosen) or next(iter(folders), "default_model")})
    by_id = {card["id"]: card for card in cards}
    bases = {str(card.get("root") or card["id"]) for card in cards if not card.get("parent")}
    if not chosen and len(bases) != 1:
        listed = ", ".join(list(by_id)[:10]) or "none"
        raise SimlabError(f"{client.url} has these models: {listed}. Choose one, as in {client.url}#NAME.")
    card = by_id[one_of("model", unquote(chosen), by_id)] if chosen else cards[0]
    kinds = {kind.engine: kind for kind in (VllmServer, SglangServer, LlamaCppServer)}
    return kinds.get(str(card.get("owned_by")), RemoteServer)(client, card)
