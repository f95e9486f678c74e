"""Finds the model's own output in saved completions: not a data set's answer, and not the prompt that it echoes.

A model may also repeat a prompt itself, so an echo is taken out only in these cases:

- Nine outputs in ten have one.
- It holds the chat template's own text, or is the whole of a prompt of 16 tokens or more as the model was given it.

Other repeats count as the model's words, with a note, and the file is refused if half its outputs are such. A chat's
last message is never taken for an echo.
"""

import bisect
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from simlab.core import chats
from simlab.core.errors import SimlabError
from simlab.core.notes import notify
from simlab.core.prompts import CHAT_FIELDS, PROMPT_FIELDS, Prompt, as_list
from simlab.core.records import parse_json
from simlab.core.tokens import PromptEncoder

_ID_FIELDS = (
    "output_token_ids", "generated_token_ids", "completion_token_ids", "output_ids", "generated_ids", "token_ids",
    "tokens",
)  # fmt: skip
_OUTPUT = "(output|response|completion|generation|prediction|reply)s?"
# A field whose name says that a model wrote it comes before one that may hold a data set's answer as well.
_OF_MODEL = re.compile(rf"(model|llm|generated|predicted)_({_OUTPUT}|answer|text|solution)|generat(ed|ions?)")
_PREDICTION = re.compile("pred(ict(ions?|ed)?)?|(model|predicted)_answer")  # This may be cut out of a longer output.
_OF_EITHER = re.compile(rf"(\w+_)?{_OUTPUT}(_text)?")
_NOT_OUTPUT = re.compile(r"(gold|ref|expected|target|true|correct|ground|gt|label|ideal|judge|sample|example)")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SURE_TOKENS = 16  # A model hardly begins by repeating a whole prompt of this length, as it was given to it.
_HABIT_SHARE = 0.9  # A program that echoes does so always, but decoding may have changed a few prompts.
_FEWEST_TOKENS = 3  # Fewer echoed tokens in a whole file may be chance, as where "Hello" is answered with "Hello!".


class Completion(NamedTuple):
    request: Prompt
    prompt: list[int]
    output: list[int]
    was_text: bool


class _Echo(NamedTuple):
    """A request as it is if its output begins with its prompt."""

    prompt: list[int]
    output: list[int] | str
    tokens: int
    is_sure: bool  # No model would have written this echo itself.


def _ids(fields: dict[str, Any], name: str, where: str) -> list[int] | None:
    """Return the token ids in this field, if any. A table's cell holds them as text, and a tensor as a batch of one."""
    value = fields.get(name)
    if isinstance(value, str) and value.startswith("["):
        value = parse_json(value, where)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    are_ids = isinstance(value, list) and value and all(type(token) is int and token >= 0 for token in value)
    return value if are_ids else None


def _answer_in(value: Any, where: str) -> chats.Message | None:
    """Return the answer in a field: a text, a message, the end of a chat, or the first of several samples."""
    if isinstance(value, str):
        return {"role": "assistant", "content": value} if value else None
    if isinstance(value, list) and value:
        return _answer_in(value[-1] if chats.is_message(value[-1]) else value[0], where)
    if chats.is_message(value):
        last = [*chats.read_message(value, where)][-1]
        return last if last["role"] == "assistant" and (last["content"] or len(last) > 2) else None
    fields = chats.lowered(value)
    if "message" in fields:
        return _answer_in({"role": "assistant"} | chats.lowered(fields["message"]), where)
    return _answer_in(fields.get("generated_text", fields.get("text")), where) if fields else None


def _answers(prompt: Prompt, where: str) -> dict[str, chats.Message]:
    """Return the answers that are likeliest to be the model's, by the names of their fields."""
    fields = {name: value for name, value in prompt.fields.items() if not _NOT_OUTPUT.match(name)}
    fields["choices"] = chats.first_choice(fields)
    for name in fields.keys() & {*CHAT_FIELDS}:
        chat = as_list(fields[name]) if isinstance(fields[name], str) else fields[name]
        fields[name] = chat[-1] if isinstance(chat, list) and len(chat) > 1 and chats.is_message(chat[-1]) else None
    # The field `text` can hold either. It is the prompt if the prompt contains it and no other field gives one.
    has_prompt_field = any(prompt.fields.get(name) for name in PROMPT_FIELDS if name != "text")
    if not has_prompt_field and isinstance(prompt.content, str) and str(fields.get("text")) in prompt.content:
        fields["text"] = None

    def named(test: Any) -> dict[str, chats.Message]:
        found = {name: _answer_in(value, where) for name, value in fields.items() if test(name)}
        return {name: answer for name, answer in found.items() if answer and answer["content"] != prompt.content}

    of_model = named(lambda name: name == "choices" or (_OF_MODEL.fullmatch(name) and not _PREDICTION.fullmatch(name)))
    of_either = named(
        lambda name: name in CHAT_FIELDS or (_OF_EITHER.fullmatch(name) and not _PREDICTION.fullmatch(name))
    )
    if predicted := named(_PREDICTION.fullmatch):
        texts = [answer["content"] for answer in predicted.values()]
        of_either = predicted | {
            name: one for name, one in of_either.items() if any(t in one["content"] for t in texts)
        }
    return of_model or of_either or named("text".__eq__)


def _saved_text(prompt: Prompt, where: str) -> tuple[str, chats.Message]:
    """Return the one answer that is the model's, with the name of its field."""
    answers = _answers(prompt, where)
    if not answers:
        gold = "Its 'answer' may be the data set's own. " if prompt.fields.get("answer") else ""
        raise SimlabError(
            f"{where}: no completion. {gold}Give the model's text as 'completion', or its token ids as "
            "'output_token_ids'."
        )
    if len({answer["content"].strip() for answer in answers.values()}) > 1:
        raise SimlabError(
            f"{where}: the fields {' and '.join(map(repr, answers))} differ, and either may be the model's output. "
            "Keep only the one that is."
        )
    name, answer = max(answers.items(), key=lambda item: len(item[1]))
    # Beside a data set's answer, `reasoning` is likely to be the data set's too.
    keys = _REASONING[:-1] if "answer" in prompt.fields else _REASONING
    thoughts = [
        text for text in map(prompt.fields.get, keys) if isinstance(text, str) and text not in answer["content"]
    ]
    return name, {"reasoning_content": thoughts[0]} | answer if thoughts else answer


class _Echoes:
    """Finds a prompt at the start of an output. Decoding may add or drop spaces and special tokens, so none count."""

    def __init__(self, encoder: PromptEncoder, eos: list[int]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.model.tokenizer
        special = {id_: token.content for id_, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        self._special, self._padding = {*special, *eos}, {self._tokenizer.pad_token_id, *eos}
        self._marks = re.compile("|".join(map(re.escape, sorted(special.values(), key=len, reverse=True))) or "(?!)")

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode([i for i in ids if i < len(self._tokenizer)], clean_up_tokenization_spaces=False)

    def _masked(self, text: str) -> str:
        return self._marks.sub(lambda match: " " * len(match[0]), text)

    def _end(self, text: str, echoed: str, anywhere: bool = False) -> int:
        """Return where `echoed` ends in a text that begins with it, or holds it `anywhere`. Otherwise return 0."""
        masked, wanted = self._masked(text), "".join(self._masked(echoed).split())
        start = "".join(masked.split()).find(wanted) if wanted else -1
        if start < 0 or (start and not anywhere):
            return 0
        end = next(itertools.islice(re.finditer(r"\S", masked), start + len(wanted) - 1, None)).end()
        trail = echoed[len(self._masked(echoed).rstrip()) :]
        return end + next(len(one) for one in (trail, self._marks.sub("", trail), "") if text.startswith(one, end))

    def find(self, request: Prompt, prompt: list[int], output: list[int] | str) -> _Echo | None:
        content: Any = request.content
        are_ids = isinstance(content[0], int)
        is_templated = self._encoder.uses_template and not are_ids
        is_sure = is_templated or len(prompt) >= _SURE_TOKENS
        if isinstance(output, list):
            ours, theirs = ([*itertools.dropwhile(self._special.__contains__, ids)] for ids in (prompt, output))
            if ours and theirs[: len(ours)] == ours:
                return _Echo(prompt, theirs[len(ours) :], len(ours), is_sure)
            if are_ids:
                return None
        text, whole = output if isinstance(output, str) else self._decode(output), self._decode(prompt)
        end = self._end(text, whole)
        if not end and is_templated:
            # The engine's system prompt may have differed, as by a date, or else it applied no template.
            last = content if isinstance(content, str) else content[-1]["content"]
            opening = whole.rpartition(last.strip())[2] if last.strip() else ""
            if not (self._masked(opening).strip() and (end := self._end(text, last.strip() + opening, anywhere=True))):
                bare = content if isinstance(content, str) else "\n\n".join(item["content"] for item in content)
                end, prompt, is_sure = self._end(text, bare), self._tokenizer.encode(bare), False
        if not end or isinstance(output, str):
            return _Echo(prompt, text[end:], len(prompt), is_sure) if end else None
        cut = bisect.bisect_left(range(len(output)), end, key=lambda size: len(self._decode(output[:size])))
        return _Echo([*itertools.dropwhile(self._padding.__contains__, output[:cut])], output[cut:], cut, is_sure)


def _accepted(echoes: list[_Echo | None], names: list[str], source: Path) -> list[_Echo | None]:
    """Keep the echoes that are no chance. A model may repeat a prompt, but a program echoes all of them."""
    found = [echo for echo in echoes if echo]
    is_telling = sum(echo.tokens for echo in found) >= _FEWEST_TOKENS or {*names} <= {"generated_text", *_ID_FIELDS}
    is_habit = is_telling and len(found) >= _HABIT_SHARE * len(echoes)
    kept = [echo if echo and (is_habit or echo.is_sure) else None for echo in echoes]
    if is_telling and not is_habit and sum(not echo.is_sure for echo in found) >= len(echoes) / 2:
        raise SimlabError(
            f"{source}: {len(found)} of {len(echoes)} outputs begin with their prompt. If a program echoed it, take it "
            "out. If the model wrote it, save each output as the last message of a chat, under 'messages'."
        )
    if removed := len(kept) - kept.count(None):
        text = f"{source}: {removed} of {len(kept)} outputs begin with their prompt, which is not counted as output."
        notify("echo-removed", text, source, severity="info" if removed == len(kept) else "caveat")
    if removed < len(found):
        text = f"{source}: {len(found) - removed} outputs begin with their prompt, taken as the model's own words."
        notify("echo-kept", text, source)
    return kept


def read_completions(requests: list[Prompt], source: Path, encoder: PromptEncoder, eos: list[int]) -> list[Completion]:
    """Return the ids of each request's prompt, and of what the model wrote after it."""
    if any(request.later_turns for request in requests):
        notify("later-turns-dropped", f"{source}: a record has one output, so only its first turn is used.", source)
    finder, names, saved, echoes = _Echoes(encoder, eos), [], [], []
    for request in requests:
        where, fields = f"{source}, request '{request.id}'", request.fields | chats.first_choice(request.fields)
        name = next((name for name in _ID_FIELDS if _ids(fields, name, where)), "")
        name, answer = (name, {}) if name else _saved_text(request, where)
        output: Any = answer["content"] if answer else _ids(fields, name, where)
        request = replace(request, content=_ids(fields, "prompt_token_ids", where) or request.content, fields=fields)
        prompt, is_message = encoder.encode(request), name in CHAT_FIELDS or "message" in fields
        names.append(name)
        saved.append((request, prompt, output, answer))
        echoes.append(None if is_message else finder.find(request, prompt, output))  # A chat's message has no echo.
    completions = []
    for (request, prompt, output, answer), echo in zip(saved, _accepted(echoes, names, source)):
        prompt, output = echo[:2] if echo else (prompt, output)
        if answer:
            text = encoder.answer_text(request, answer | {"content": output})
            output = encoder.model.tokenizer.encode(text, add_special_tokens=False)
        if eos and request.fields.get("finish_reason") in ("stop", "tool_calls") and not set(output) & set(eos):
            output = [*output, eos[0]]  # Engines leave the EOS out of the text.
        if not output:
            raise SimlabError(f"{source}, request '{request.id}': no completion follows its prompt.")
        completions.append(Completion(request, prompt, output, bool(answer)))
    if retokenised := sum(one.was_text for one in completions):
        notify(
            "retokenised",
            f"{retokenised} of {len(completions)} completions were text and had to be tokenised again. The engine may "
            "have split the same text differently, so give token ids where you can.",
        )
    return completions
