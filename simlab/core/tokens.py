"""Converts between text and token ids, and checks that two models share a vocabulary."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any, Protocol

from simlab.core.chats import MARK, Message, split_turn, tools_as_text, with_reasoning
from simlab.core.errors import SimlabError
from simlab.core.notes import notify
from simlab.core.prompts import Prompt

TemplateArguments = Mapping[str, Any] | None

# transformers takes these for itself, so they would change how the text is encoded and not what the template writes.
_NOT_FOR_TEMPLATES = {"messages", "conversation", "chat_template", "tokenize", "add_generation_prompt", "max_length"}


class Tokenized(Protocol):
    """A model with a tokenizer, which is one of transformers' or has the same few methods."""

    @property
    def name(self) -> str: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def tokenizer(self) -> Any: ...


def _checked_arguments(model: Tokenized, arguments: TemplateArguments, chat: bool | None) -> dict[str, Any]:
    """Return the template's arguments as JSON values. Refuse one that the template would ignore or misread."""
    if not arguments:
        return {}
    try:
        arguments = json.loads(json.dumps(dict(arguments), allow_nan=False))
    except (TypeError, ValueError):
        raise SimlabError('--chat-template-kwargs is a JSON object, such as {"enable_thinking": false}.') from None
    template = model.tokenizer.chat_template
    if chat is False or not template:
        cause = "--no-chat turns it off" if template else f"'{model.name}' has none"
        raise SimlabError(f"--chat-template-kwargs are for a chat template, but {cause}.")
    text = " ".join(template.values()) if isinstance(template, dict) else str(template)
    code = " ".join(re.findall(r"\{[{%](.*?)[}%]\}", text, re.DOTALL))
    names = set(re.findall(r"[A-Za-z_]\w*", code)) - _NOT_FOR_TEMPLATES
    for name in () if template is True else arguments.keys() - names:  # A server may not show its template.
        near = get_close_matches(name, names, 1, 0.5)
        hint = f"Did you mean '{near[0]}'?" if near else "Leave it out of --chat-template-kwargs."
        raise SimlabError(f"The chat template of '{model.name}' takes no argument '{name}'. {hint}")
    for name, value in arguments.items():
        if isinstance(value, str) and value.lower() == "false":
            raise SimlabError(
                f"A chat template takes the text '{value}' as true. Give {name} as false, with no quotes."
            )
    return arguments


class PromptEncoder:
    """Turns prompts into a model's ids. `chat=None` applies the chat template if the model has one."""

    def __init__(
        self, model: Tokenized, chat: bool | None = None, chat_template_kwargs: TemplateArguments = None
    ) -> None:
        self.model, self._chat = model, chat
        self._arguments = _checked_arguments(model, chat_template_kwargs, chat)

    def header_fields(self) -> dict[str, Any]:
        return {"chat_template_kwargs": self._arguments} if self._arguments else {}

    @property
    def uses_template(self) -> bool:
        return self._chat is not False and bool(self.model.tokenizer.chat_template)

    def render(self, prompt: Prompt, messages: list[Message], prompting: bool) -> str:
        """Apply the chat template to messages of this prompt's request. `prompting` opens an answer after them."""
        try:
            return self.model.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting, **self._arguments
            )
        except Exception as error:  # A template raises whatever its author chose.
            raise SimlabError(
                f"Request '{prompt.id}': the chat template of '{self.model.name}' says: {error}"
            ) from None

    def answer_text(self, prompt: Prompt, answer: Message) -> str:
        """Return what the model wrote for a saved answer, with its reasoning and its calls of tools, and no EOS."""
        if not answer.keys() & {"reasoning_content", "tool_calls"}:
            return answer["content"]
        [as_text] = tools_as_text([answer], None)
        if not self.uses_template:
            return with_reasoning(as_text["content"], answer, "")
        render, question = partial(self.render, prompt), {"role": "user", "content": "Hello."}
        text = split_turn(render, [question, answer])[1]
        if any(call["function"]["name"] not in text for call in answer.get("tool_calls", ())):
            text = split_turn(render, [question, as_text])[1]
        ending = split_turn(render, [question, {"role": "assistant", "content": MARK}])[1].partition(MARK)[2]
        return text.removesuffix(ending)

    def next_turn(self, prompt: Prompt, answer: list[int]) -> Prompt:
        """Return the chat so far with the user's next turn. As in Spec-Bench, the answer goes back in as text."""
        content: Any = prompt.content
        chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
        said = {"assistant": _decode(self.model.tokenizer, answer).strip(), "user": prompt.later_turns[0]}
        messages = [*chat, *({"role": role, "content": text} for role, text in said.items())]
        return replace(prompt, content=messages, later_turns=prompt.later_turns[1:])

    def encode(self, prompt: Prompt) -> list[int]:
        tokenizer, name = self.model.tokenizer, self.model.name
        content: Any = prompt.content
        if isinstance(content, list) and isinstance(content[0], int):
            if max(content) >= self.model.vocab_size:
                raise SimlabError(f"Request '{prompt.id}' holds the token id {max(content)}, which '{name}' lacks.")
            if self._arguments:
                text = "--chat-template-kwargs do not change the prompts that are token ids already."
                notify("template-arguments-unused", text)
            return content
        if self._chat and not tokenizer.chat_template:
            raise SimlabError(f"'{name}' has no chat template. Use --no-chat.")
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if not self.uses_template:
            ids = tokenizer.encode("\n\n".join(message["content"] for message in messages))
        else:
            ids = tokenizer.encode(self.render(prompt, messages, True), add_special_tokens=False)
        if not ids:
            raise SimlabError(f"Request '{prompt.id}': the prompt has no tokens.")
        return ids


def check_same_tokenizer(target: Tokenized, drafter: Tokenized) -> None:
    """Refuse a pair whose ids mean different text. Padding and added special tokens may differ."""
    if target is drafter or target.tokenizer is drafter.tokenizer:
        return
    added = set(target.tokenizer.added_tokens_decoder) & set(drafter.tokenizer.added_tokens_decoder)
    ours, theirs = ({i: text for text, i in model.tokenizer.get_vocab().items()} for model in (target, drafter))
    for index in sorted(ours.keys() & theirs.keys() - added):
        if ours[index] != theirs[index]:
            raise SimlabError(
                f"'{target.name}' and '{drafter.name}' have different tokenizers: id {index} is {ours[index]!r} in one "
                f"and {theirs[index]!r} in the other. Use a drafter from the target's family."
            )


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode([i for i in ids if i < len(tokenizer)], clean_up_tokenization_spaces=False)


def token_texts(tokenizer: Any, ids: Iterable[int]) -> dict[int, str]:
    """Return each token's text. It is decoded after another token, so that a leading space survives."""
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
    skip = len(_decode(tokenizer, anchor))
    return {index: _decode(tokenizer, [*anchor, index])[skip:] for index in sorted(ids)}


def text_pieces(tokenizer: Any, before: list[int], output: list[int]) -> list[str]:
    """Return the text that each output token adds. A character that spans tokens goes to the last of them."""
    pieces: list[str] = []
    context = before[-1:]
    pending: list[int] = []
    for index, token in enumerate(output):
        pending.append(token)
        text = _decode(tokenizer, context + pending)[len(_decode(tokenizer, context)) :]
        if text.endswith("\ufffd") and len(pending) < 4 and index + 1 < len(output):
            pieces.append("")
        else:
            pieces.append(text)
            context, pending = pending, []
    return pieces
