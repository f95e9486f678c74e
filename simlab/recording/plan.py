"""The requests that a recording works on, and its settings."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike, plain_name
from simlab.core.limits import MAX_RECORDED_DRAFTERS, check_range
from simlab.core.prompts import Prompt, Prompts
from simlab.core.tokens import PromptEncoder
from simlab.hardware.profile import short_name

if TYPE_CHECKING:
    from simlab.recording.models.sampling import Sampling

USUAL_BATCH_SIZE = 16


@dataclass(frozen=True)
class Plan:
    max_new_tokens: int
    depth: int
    eos: list[int]
    sampling: "Sampling"
    batch_size: int

    def rows(self, usual: int) -> int:
        """Return how many rows to put in a pass that takes `usual` at the default batch size, and never more."""
        return max(usual * min(self.batch_size, USUAL_BATCH_SIZE) // USUAL_BATCH_SIZE, 1)

    def reach(self, start: int) -> int:
        """Return the most tokens to record of a draft that begins at output position `start`."""
        return min(self.depth, self.max_new_tokens - start - 1)


@dataclass
class Item:
    """One request on its way through the recorder."""

    id: str
    group: str | None
    prompt: list[int]
    output: list[int] = field(default_factory=list)
    turn: int = 1  # This counts the turns of a chat that the recording itself leads.
    source: Prompt | None = None  # The prompt's ids were made from this.

    @classmethod
    def of(cls, prompt: Prompt, encoder: PromptEncoder, turn: int = 1) -> "Item":
        name = prompt.id if turn == 1 else f"{prompt.id}/{turn}"
        return cls(name, prompt.group, encoder.encode(prompt), [], turn, prompt)

    def fields(self) -> dict[str, Any]:
        """Return the request's own fields, in the open form."""
        fields = {"id": self.id, "group": self.group, "prompt": self.prompt, "output": self.output}
        return fields | {"turn": self.turn} if self.turn > 1 else fields

    @cached_property
    def key(self) -> str:
        """The request's name in the journal. It covers an output that was given, but not one that was generated."""
        return hashlib.sha256(json.dumps([self.id, self.prompt, self.output]).encode()).hexdigest()[:24]


Support = list[tuple[np.ndarray, np.ndarray]]  # Each output position has the target's likeliest ids and probabilities.
SupportOf = Callable[[Item], Support]
Recorded = Iterator[tuple[Item, dict[str, Any]]]  # Each item comes with the drafter's fields, in the open form.


def turn_by_turn(
    items: list[Item], encoder: PromptEncoder | None, eos: list[int], complete: Callable[[list[Item]], list[Item]]
) -> list[Item]:
    """Return the requests of every turn of these prompts, chat by chat. A turn's prompt holds the earlier answers.

    `complete` gives the items of one turn their outputs, and returns those that it had time for.
    """
    chats = {item.source.id if item.source else item.id: list[Item]() for item in items}
    while items:
        answered, items = complete(items), []
        for item in answered:
            chats[item.source.id if item.source else item.id].append(item)
            if encoder and item.source and item.source.later_turns:
                answer = [token for token in item.output if token not in eos]
                items.append(Item.of(encoder.next_turn(item.source, answer), encoder, item.turn + 1))
    return [item for chat in chats.values() for item in chat]


def drafted_ids(fields: Any) -> Iterator[int]:
    """Yield the ids of every list named `draft`, at any depth in a request's fields."""
    if isinstance(fields, dict):
        yield from fields.get("draft", ())
    for part in fields.values() if isinstance(fields, dict) else fields:
        if isinstance(part, dict) or (isinstance(part, list) and part and isinstance(part[0], dict)):
            yield from drafted_ids(part)


# A drafter is a model's name, folder or file, a URL, or a model in memory. Several come as a list, or by name.
Drafters = Any


def named_drafters(drafters: Drafters) -> dict[str, Any]:
    """Return several drafters by names that differ and that can name a file. For a single one, return nothing."""
    if not isinstance(drafters, Mapping | list | tuple):
        return {}
    check_range("The number of drafters", len(drafters), 1, MAX_RECORDED_DRAFTERS)
    named: dict[str, Any] = {}
    for key, drafter in drafters.items() if isinstance(drafters, Mapping) else zip(drafters, drafters):
        if drafter is None:
            raise SimlabError("None is no drafter. Any trace serves the drafters that need no model.")
        if not isinstance(key, str | Path):
            key = getattr(key, "name", None) or f"{getattr(key, 'name_or_path', '') or type(key).__name__} in memory"
        stem = short_name(str(key)).rpartition("@")[2].removesuffix(".gguf")  # A URL's password is left out.
        stem = re.sub(r"[^\w.]+", "-", stem).strip("-.")[:100] or "drafter"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        named[next(name for name in names if name.lower() not in map(str.lower, named))] = drafter
    return named


def trace_paths(out: PathLike | None, names: Iterable[str]) -> dict[str, Path]:
    """Return where each of several drafters' traces goes, if they are to be saved."""
    if out is None:
        return {}
    if plain_name(out).suffix.lower() in (".parquet", ".jsonl") or (Path(out).exists() and not Path(out).is_dir()):
        raise SimlabError(f"Several drafters give a trace each, so --out is a folder, and not the file {out}.")
    return {name: Path(out, f"{name}.parquet") for name in names}


def origin_of(prompts: Prompts) -> dict[str, Any]:
    """Return the header field that names the file of prompts, if they came from one."""
    return {"prompts": plain_name(prompts).stem} if isinstance(prompts, str | Path) else {}


def shard_of(items: list[Item], shard: str) -> tuple[list[Item], dict[str, Any]]:
    """Return the requests of the shard i/n, and the header field that describes the shard."""
    match = re.fullmatch(r"\s*(\d{1,9})/(\d{1,9})\s*", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise SimlabError(f"--shard is i/n with i from 0 to n - 1, such as 0/8, but is '{shard}'.")
    index, count = int(match[1]), int(match[2])
    chats = [number - 1 for number in itertools.accumulate(int(item.turn == 1 or item is items[0]) for item in items)]
    if count > chats[-1] + 1:
        raise SimlabError(f"--shard {shard}: there are only {chats[-1] + 1} prompts, so some shards would be empty.")
    whole = Item("", None, [int(item.key, 16) for item in items]).key
    kept = [item for item, chat in zip(items, chats) if chat % count == index]
    return kept, {"shard": {"index": index, "count": count, "prompts": whole}}
