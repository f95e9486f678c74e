"""Read saved chats and agents' transcripts. Each assistant turn is a request, whose prompt is all that precedes it."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from simlab.core.chat_format import ChatFormat
from simlab.core.chats import (
    CHAT_KEYS,
    Message,
    first_choice,
    is_message,
    json_or_text,
    lowered,
    opened,
    read_message,
    text_of,
)
from simlab.core.errors import SimlabError
from simlab.core.files import plain_name
from simlab.core.limits import MAX_CHAT_CHARS, MAX_CHAT_TURNS
from simlab.core.notes import notify
from simlab.core.records import OnDamage, filled_lines, is_parquet, json_document, parquet_records, parse_json
from simlab.engines.importing.entry import LoggedRequest


def looks_like_chats(start: str) -> bool:
    """Return whether a file holds chats, given its first characters or its columns' names."""
    return bool(re.search(r'"(role|from)"\s*:', start, re.IGNORECASE)) or bool({*start.split(",")} & {*CHAT_KEYS})


def _values(path: Path, on_damage: OnDamage) -> Iterator[tuple[str, Any]]:
    if is_parquet(path):
        yield from parquet_records(path)
        return
    for index, (where, written) in enumerate(filled_lines(path, strict=True)):
        line = written.strip()
        if not index and line[0] + line[-1] not in ("{}", "[]"):
            yield str(path), json_document(path, strict=True)
            return
        try:
            yield where, parse_json(line, where)
        except SimlabError as error:
            on_damage(error)


def _chats(path: Path, on_damage: OnDamage) -> Iterator[tuple[str, Any]]:
    """Yield the place and the record of each chat. Messages that stand alone, one a line, make one chat."""
    loose = []
    for where, value in _values(path, on_damage):
        if is_message(value):
            loose.append(value)
        elif isinstance(value, list) and not any(map(is_message, value)):
            yield from ((f"{where}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield where, value
    if loose:
        yield str(path), loose


def _check_size(chat: list[Message], ends: list[int], tools: Any, where: str) -> None:
    """Refuse a chat that is too long. Each prompt holds the turns before it, so the work grows with their square."""
    sizes = list(
        itertools.accumulate(len(json.dumps(part, ensure_ascii=False, default=str)) for part in (tools, *chat))
    )
    for size, limit, what in (
        (len(ends), MAX_CHAT_TURNS, "answers"),
        (sum(sizes[end] for end in ends), MAX_CHAT_CHARS, "characters in all its prompts together"),
    ):
        if size > limit:
            raise SimlabError(
                f"{where}: this chat has {size:,} {what}, over the limit of {limit:,}. Each answer's prompt holds all "
                "that precedes it, so split the chat where its context was cleared, or keep its first part."
            )


class Transcripts:
    """The reader of one import, whose chats all go into one trace in the order in which they are read."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format, self._ids, self._texts = chat_format, Counter[str](), dict[int, str]()
        self._header: dict[str, Any] = {"kind": "tokens", "target": chat_format.name, "eos": chat_format.eos}
        self._header |= {"origin": "transcripts", "retokenised": True, "token_text": self._texts}

    def matches(self, path: Path, start: str) -> bool:
        return looks_like_chats(start)

    def _requests(self, record: Any, where: str, default_id: str) -> list[dict[str, Any]]:
        outer = lowered(record) if isinstance(record, dict) else {"messages": record}
        fields = opened(outer)
        saved = next((json_or_text(fields[key]) for key in CHAT_KEYS if key in fields), None)
        if not isinstance(saved, list):
            raise SimlabError(f"{where} holds no chat: a list under 'messages', or under ShareGPT's 'conversations'.")
        chat = [{"role": "system", "content": text_of(fields["system"])}] if fields.get("system") else []
        for number, message in enumerate(saved, 1):
            chat += read_message(message, f"{where}, message {number}")
        ends = [end for end in range(2, len(chat) + 1) if chat[end - 1]["role"] == "assistant"]
        # A log of calls repeats the earlier turns in each, so there only the response is a request.
        if answer := first_choice(outer).get("message"):
            chat += read_message({"role": "assistant"} | lowered(answer), where)
            ends = [len(chat)]
        tools = json_or_text(fields.get("tools") or fields.get("functions"))
        _check_size(chat, ends, tools, where)
        name, requests = str(outer.get("id", default_id)), []
        self._ids[name] += 1
        if self._ids[name] > 1:
            name += f" ({self._ids[name]})"
        group = outer.get("group", outer.get("category"))
        for turn, end in enumerate(ends, 1):
            if any(chat[end - 1].get(key) for key in ("content", "tool_calls", "reasoning_content")):
                prompt, output = self._format.turn(chat[:end], tools if isinstance(tools, list) else None, where)
                request: dict[str, Any] = {"id": f"{name}/{turn}", "prompt": prompt, "output": output}
                request |= {"turn": turn} if turn > 1 else {}
                if output:
                    requests.append(request if group is None else request | {"group": str(group)})
        return requests

    def read(self, path: Path, on_damage: OnDamage) -> Iterator[LoggedRequest]:
        count = 0
        for number, (where, record) in enumerate(_chats(path, on_damage), 1):
            try:
                requests = self._requests(record, where, f"{plain_name(path).stem}-{number}")
            except SimlabError as error:
                on_damage(error)
                continue
            for request in requests:
                for token in {*request["prompt"], *request["output"]} - self._texts.keys():
                    self._texts[token] = self._format.token_text(token)
                count += 1
                yield LoggedRequest(("", "transcripts", ""), self._header, where, request)
        if not count:
            notify(
                "no-answer",
                f"{path} has no answer of the assistant's to an earlier message, so it adds no request.",
                path,
            )
