"""Reads prompt files, in the formats and shapes in which data sets come."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from simlab.core import chats
from simlab.core.errors import SimlabError, public, suggest
from simlab.core.files import PathLike, guarded, lines, plain_name
from simlab.core.limits import MAX_CHAT_TURNS, check_range
from simlab.core.notes import notify
from simlab.core.paragraphs import text_prompts
from simlab.core.records import (
    Record,
    field_name,
    filled_lines,
    first_line,
    is_filler,
    is_parquet,
    json_document,
    json_lines,
    parquet_records,
    parse_json,
    table_records,
)

CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = (
    "prompt",
    "question",
    "problem",
    "turns",
    "messages",
    "prompt_token_ids",
    "instruction",
    *CHAT_FIELDS[1:],
    "text",
)
_ID_FIELDS = ("id", "question_id", "task_id", "unique_id", "custom_id")
_GROUP_FIELDS = ("group", "category", "subject")
_LIST_FIELDS = ("turns", *CHAT_FIELDS, "prompt_token_ids")
# These are further parts of a prompt, in the order in which they are joined to it.
_SYSTEM = ("system", "system_prompt")
_BEFORE = (*_SYSTEM, "context", "passage", "article", "document")
_AFTER = ("input",)
_NOT_JOINED = ("choices", "options")
_PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w -]*)\}")

Content = str | list[dict[str, str]] | list[int]  # A prompt is text, chat messages or token ids.


@public
@dataclass(frozen=True)
class Prompt:
    """One prompt, with its `id`, its `content` and perhaps its `group`."""

    id: str
    content: Content
    group: str | None = None
    fields: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # These are its record's fields.
    later_turns: tuple[str, ...] = ()  # The user says each of these after an answer.


Prompts = PathLike | Sequence[Prompt | str | dict[str, Any]]


def _items(values: Sequence[Any], source: str) -> Iterator[Record]:
    for number, item in enumerate(values, 1):
        yield f"{source}, item {number}", item if isinstance(item, dict) else {"prompt": item}


def _json_document(path: PathLike) -> Iterator[Record]:
    value = json_document(path, strict=True)
    if isinstance(value, dict) and not any(field_name(key) in PROMPT_FIELDS for key in value):
        lists = [item for item in value.values() if isinstance(item, list)]
        value = lists[0] if len(lists) == 1 else value  # The prompts may be wrapped, as in {"data": [...]}.
    return _items(value if isinstance(value, list) else [value], str(path))


def _is_json(path: PathLike, first: str) -> bool:
    """Return whether a file with another suffix is JSON. A prompt too may begin with a list: '["a", "b"]: sort'."""
    if re.match(r'(\[\s*)?\{\s*"|[\[{]$|\[\s*".*",$', first):
        return True
    if re.match(r'\[\s*"', first):
        with contextlib.suppress(SimlabError):
            return bool(json_document(path))
    return False


def _is_header(line: str, wanted: Sequence[str]) -> bool:
    """Return whether a line holds the names of two or more columns, such as id,prompt."""
    cells = [cell.strip('"') for cell in re.split(r"[,;\t]", line)]
    return (
        len(cells) > 1
        and all(re.fullmatch(r"\w*", cell) for cell in cells)
        and any(field_name(cell) in wanted for cell in cells)
    )


def _text_lines(path: PathLike, wanted: Sequence[str]) -> Iterator[Record]:
    warned = False
    for number, text in text_prompts(path):
        if not warned and (
            re.match(r"""\[?\{\s*["']\w+["']\s*:""", text) or text.lower() in wanted or _is_header(text, wanted)
        ):
            warned = True
            notify(
                "prompts-as-lines",
                f"{path} is read as one prompt a line, though line {number} looks like JSON or a table's header. "
                "If it is, end the file's name in .jsonl or .csv.",
                path,
            )
        yield f"{path}, line {number}", {"prompt": text}


def _one_column(path: PathLike, name: str) -> Iterator[Record]:
    """Yield the cells of a table with one column. Excel quotes no comma there if its separator is another mark."""
    reader = csv.reader((f"{line}\n" for _, line in lines(path, strict=True)), delimiter="\0", strict=True)
    try:
        for cell in itertools.islice((row[0].strip() for row in reader if not is_filler("".join(row))), 1, None):
            yield f"{path}, line {reader.line_num}", {name: cell}
    except csv.Error as error:
        raise SimlabError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from None


def _table(path: PathLike, wanted: Sequence[str]) -> Iterator[Record]:
    """Yield a table's rows. A cell that holds a list of messages or of turns is read as that list."""
    header = field_name(first_line(path).strip('"'))
    for where, row in _one_column(path, header) if header in wanted else table_records(path, wanted, strict=True):
        for name in row.keys() & {*wanted}:
            items = as_list(row[name])
            is_chat = items and all(map(chats.is_message, items))
            if is_chat or (items and name not in PROMPT_FIELDS):
                row[name] = items
        yield where, row


def as_list(text: str) -> list[Any] | None:
    """Parse a text that is one whole list, in JSON or as Python and pandas print it. Otherwise return None."""
    for parse in (json.loads, ast.literal_eval) if text.startswith("[") else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parsed if isinstance(parsed := parse(text), list) else None
    return None


def _records(path: PathLike, wanted: Sequence[str]) -> Iterator[Record]:
    suffix = plain_name(path).suffix.lower()
    if suffix == ".parquet" or is_parquet(path):
        return parquet_records(path)
    if suffix in (".csv", ".tsv"):
        return _table(path, wanted)
    first = first_line(path)
    if suffix in (".jsonl", ".ndjson") and not first.startswith("["):
        return json_lines(path, strict=True)
    if suffix in (".json", ".jsonl", ".ndjson") or _is_json(path, first):
        if first.startswith("{") and first.endswith("}") and any(itertools.islice(filled_lines(path), 1, 2)):
            return json_lines(path, strict=True)  # A second line follows a whole object.
        return _json_document(path)
    return _table(path, wanted) if _is_header(first, wanted) else _text_lines(path, wanted)


def _messages(saved: list[Any], where: str) -> list[dict[str, str]]:
    """Return a chat up to its last answer, as roles and texts. Return nothing if it has no text."""
    chat: list[chats.Message] = []
    for number, item in enumerate(saved, 1):
        role = chats.lowered(item).get("role")
        # A template may know a role by its own name, such as developer, so such a name stays.
        is_own = isinstance(role, str) and chats.ROLE_OF.get(role.strip().lower()) not in ("user", "assistant")
        read = chats.read_message(
            chats.lowered(item) | {"role": "user"} if is_own else item, f"{where}, message {number}"
        )
        chat += [message | {"role": str(role).lower()} for message in read] if is_own else read
    if len(chat) > 1 and chat[-1]["role"] == "assistant":
        chat.pop()
    if any("tool_calls" in message for message in chat):
        notify("tools-as-text", "Calls of tools in the prompts, and their results, are written as JSON within tags.")
        chat = chats.tools_as_text(chat, None)
    has_text = any(message["content"].strip() for message in chat)
    return [{"role": message["role"], "content": message["content"]} for message in chat] if has_text else []


def _fields(raw: dict[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
    """Return a record's fields. If it holds no prompt itself, those of the request within it count too."""
    fields = {field_name(key): value for key, value in raw.items()}
    if any(isinstance(fields.get(name), str | list) for name in wanted):
        return fields
    inner = {name: value for name, value in chats.opened(fields).items() if fields.get(name) is not value}
    if "input" in inner:  # OpenAI's Responses API has its own names.
        inner = {"prompt": inner.pop("input"), "system": inner.get("instructions")} | inner
    if isinstance(inner.get("system"), list):
        inner["system"] = chats.text_of(inner["system"])
    return fields | inner


def _turns(value: Any, name: str | None, where: str) -> tuple[Content, tuple[str, ...]]:
    """Return a field's prompt, and the user's later turns."""
    if name in _LIST_FIELDS and isinstance(value, str) and value.startswith("["):
        value = as_list(value) or parse_json(value, where)  # The parser's error says what is wrong.
    later: list[str] = []
    if isinstance(value, list) and value:
        if all(isinstance(item, str) for item in value):
            check_range(f"{where}: the number of turns", len(value), 1, MAX_CHAT_TURNS)
            value, *later = value
        elif all(type(item) is int and item >= 0 for item in value):
            return value, ()
        elif all(map(chats.is_message, value)):
            if messages := _messages(value, where):
                return messages, ()
        elif all("type" in chats.lowered(item) for item in value):
            value = chats.text_of(value)
    if not isinstance(value, str) or not value.strip():
        raise SimlabError(
            f"{where}: the prompt is {value!r:.60}. It must be text, a list of turns, "
            "a list of messages with 'role' and 'content', or token ids, and not empty."
        )
    return value, tuple(filter(str.strip, later))


def _fill(template: str, fields: dict[str, Any], where: str) -> str:
    """Replace each {field}. Other braces, as in \\boxed{}, stay as they are."""
    names = _PLACEHOLDER.findall(template)
    if not any(field_name(name) in fields for name in names):
        hint = suggest(names[0], fields) if names else "Put {prompt} where the prompt goes."
        raise SimlabError(f"{where}: the template names none of this record's fields. {hint}")
    for name in names:
        if field_name(name) not in fields:
            text = f"{{{name}}} in the template is no field of the prompts, so it stays as it is."
            notify("unknown-template-field", text, name)
    return _PLACEHOLDER.sub(lambda match: str(fields.get(field_name(match[1]), match[0])), template)


def _joined(content: Content, fields: dict[str, Any], source: str) -> Content:
    """Join the prompt to its record's other parts, such as an instruction's input, each as a paragraph."""
    parts = {name: fields[name] for name in (*_BEFORE, *_AFTER) if isinstance(fields.get(name), str)}
    parts = {name: text for name, text in parts.items() if text.strip()}
    if isinstance(content, str):
        parts = {name: text for name, text in parts.items() if source == "instruction" or text not in content}
        if parts:
            notify(
                "fields-joined",
                f"Each prompt joins the fields {', '.join([source, *parts])}. --field or --template chooses otherwise.",
            )
        before = [name for name in parts if name in _BEFORE and (source, name) != ("instruction", "context")]
        after = [name for name in parts if name not in before]
        content = "\n\n".join([*map(parts.__getitem__, before), content, *map(parts.__getitem__, after)])
    elif isinstance(content[0], dict) and content[0]["role"] != "system":
        system = [{"role": "system", "content": parts[name]} for name in _SYSTEM if name in parts]
        content = [*system[:1], *content]
    for name in (name for name in (*_NOT_JOINED, *_BEFORE, *_AFTER) if isinstance(content, str) and fields.get(name)):
        is_response = name == "choices" and chats.first_choice(fields)
        if not is_response and (name in _NOT_JOINED or not isinstance(fields[name], str)):
            text = f"The field '{name}' is not part of the prompts. --template '{{prompt}} {{{name}}}' puts it in."
            notify("field-unused", text, name)
    return content


def _prompt(number: int, record: Record, wanted: Sequence[str], template: str | None) -> Prompt:
    where, raw = record
    fields = _fields(raw, wanted)
    if fields.get("tools"):
        notify("field-unused", "The field 'tools' is not part of the prompts. Give token ids to include it.", "tools")

    def first(names: Sequence[str]) -> str | None:
        return next((name for name in names if fields.get(name) not in (None, "")), None)

    source = first(wanted)
    if template is None and not any(name in fields for name in wanted):
        raise SimlabError(
            f"{where}: no field {' or '.join(wanted[:5])}. Name one with --field. {suggest(wanted[0], raw)}"
        )
    is_all_template = source is None and template is not None
    content, later = (None, ()) if is_all_template else _turns(fields.get(source or ""), source, where)
    placed = [field_name(name) for name in _PLACEHOLDER.findall(template or "{prompt}")]
    if content and source and len(wanted) > 1 and "prompt" in placed:  # With --field, only that one part is taken.
        content = _joined(content, {name: value for name, value in fields.items() if name not in placed}, source)
    if template is not None:
        if isinstance(content, list):
            raise SimlabError(f"{where}: --template applies to text, but this prompt is a list of messages or ids.")
        content = _fill(template, fields if content is None else fields | {"prompt": content}, where)
    assert content is not None
    name, group = (fields.get(first(names) or "") for names in (_ID_FIELDS, _GROUP_FIELDS))
    return Prompt(
        str(number if name is None else name).strip(),
        content,
        None if group is None else str(group).strip(),
        fields,
        later,
    )


@public
@guarded()
def read_prompts(
    source: Prompts, *, field: str | None = None, template: str | None = None, limit: int | None = None
) -> list[Prompt]:
    """Read prompts from JSON Lines, JSON, CSV, Parquet, text (lines or paragraphs) or a Python list.

    `field` names the field that holds the prompt. `template` is text in which {prompt}, or any other field in
    braces, is filled in.
    """
    wanted = [field_name(field)] if field else [*PROMPT_FIELDS]
    if not isinstance(source, str) and isinstance(source, Sequence):
        if source and all(isinstance(item, Prompt) for item in source):
            return [item for item in source if isinstance(item, Prompt)][:limit]
        records, label = _items(source, "prompts"), "The list of prompts"
    else:
        named = [field_name(name) for name in _PLACEHOLDER.findall(template or "")]
        records, label = _records(source, wanted + named), str(source)
    prompts = [_prompt(i, record, wanted, template) for i, record in enumerate(itertools.islice(records, limit), 1)]
    if not prompts:
        raise SimlabError(f"{label} holds no prompts.")
    seen: Counter[str] = Counter()
    for index, prompt in enumerate(prompts):
        seen[prompt.id] += 1
        if seen[prompt.id] > 1:
            notify("ids-repeated", f"{label} repeats ids. The repeats are numbered, as in 'id#2'.", label)
            prompts[index] = replace(prompt, id=f"{prompt.id}#{seen[prompt.id]}")
    return prompts
