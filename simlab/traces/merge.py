"""Describe a whole trace, or join the shards of a recording."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from simlab.core.errors import SimlabError, public
from simlab.traces.encode import TARGET_RANK
from simlab.traces.row_group import RowGroup
from simlab.traces.trace import Trace, TraceLike, load_trace

_MAY_DIFFER = {"shard", "token_text", "versions", "device", "drafter_device", "target_vocab_size", "drafter_vocab_size"}
_TOPS = (1, 3, 10)
_COUNTS = ("flipped", "retokenised", "guessed_drafts")  # These add up over the parts.


def _settings(trace: Trace) -> dict[str, Any]:
    shard = trace.header.get("shard") or {}
    if shard and not (isinstance(shard, dict) and all(type(shard.get(key)) is int for key in ("index", "count"))):
        raise SimlabError(f"{trace.source}: the header's 'shard' needs the whole numbers 'index' and 'count'.")
    fields = {key: value for key, value in trace.header.fields().items() if key not in {*_MAY_DIFFER, *_COUNTS}}
    return fields | {"number of shards": shard.get("count"), "set of prompts": shard.get("prompts")}


def _chats(trace: Trace) -> Iterator[list[dict[str, Any]]]:
    """Yield each request together with its later turns."""
    chat: list[dict[str, Any]] = []
    for request in trace.requests():
        if chat and request.get("turn", 1) == 1:
            yield chat
            chat = []
        chat.append(request)
    yield chat


@public
def merge_traces(traces: Iterable[TraceLike], *, allow_missing: bool = False) -> Trace:
    """Join traces, and put shards' requests back in their original order. Refuse mismatched or repeated parts."""
    parts = [load_trace(trace) for trace in traces]
    if not parts:
        raise SimlabError("No trace is given.")
    ours = _settings(parts[0])
    for part in parts[1:]:
        theirs = _settings(part)
        for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            raise SimlabError(
                f"{parts[0].source} and {part.source} do not match: "
                f"their {key} is {ours.get(key)!r} and {theirs.get(key)!r}."
            )
    count = ours["number of shards"]
    if count:
        by_index: dict[int, Trace] = {}
        for part in parts:
            index = part.header.get("shard")["index"]
            if index in by_index:
                raise SimlabError(f"Shard {index}/{count} is repeated: {by_index[index].source} and {part.source}.")
            by_index[index] = part
        if len(parts) < count and not allow_missing:
            missing = ", ".join(map(str, itertools.islice((i for i in range(count) if i not in by_index), 10)))
            raise SimlabError(f"Of {count} shards, these are missing: {missing}. Record them, or use --allow-missing.")
        parts = [by_index[index] for index in sorted(by_index)]

    def requests() -> Iterator[dict[str, Any]]:
        streams, seen = [_chats(part) for part in parts], set()
        batches = itertools.zip_longest(*streams, fillvalue=[]) if count else streams  # Shards were dealt in turn.
        for request in (request for batch in batches for chat in batch for request in chat):
            if request["id"] in seen:
                raise SimlabError(f"The request '{request['id']}' is repeated among the traces.")
            seen.add(request["id"])
            yield request

    header = {key: value for key, value in parts[0].header.fields().items() if key != "shard"}
    for key in _COUNTS:
        values = [part.header.get(key) for part in parts]
        if counts := [value for value in values if isinstance(value, int)]:
            header[key] = sum(counts)
    header["token_text"] = dict(sorted(item for part in parts for item in part.header.token_text.items()))
    return Trace.from_requests(header, requests(), "merged")


def _target_ranks(row_group: RowGroup) -> Iterator[np.ndarray]:
    """Yield each request's ranks of the target's tokens, if it has them. A place with no draft has -1."""
    for row, text in enumerate(row_group.table["extra"].to_pylist()):
        ranks = row_group.extra(row).get(TARGET_RANK) if TARGET_RANK in (text or "") else None
        if isinstance(ranks, list) and all(type(rank) is int for rank in ranks) and max(ranks, default=-1) >= 0:
            yield np.array([rank for rank in ranks if rank >= 0], float)


@public
def trace_info(trace: TraceLike) -> dict[str, Any]:
    """Check the whole trace, and return its header and its totals."""
    trace = load_trace(trace)
    form = trace.form
    totals: Counter[str] = Counter()
    groups: Counter[str] = Counter()
    ranks: list[np.ndarray] = []
    for row_group in trace.row_groups(["id", "group", "extra", *form.token_columns] if trace.is_checked else None):
        ranks += _target_ranks(row_group)
        totals.update(tokens=int(row_group.tokens.sum()), prompt_tokens=len(row_group["prompt"].values))
        groups.update(group for group in row_group.groups if group is not None)
        totals.update(form.totals(row_group))
    facts = {key: value for key, value in trace.header.fields().items() if key != "token_text"}
    facts |= {"requests": len(trace), **totals, "signals": list(trace.header.signals), "groups": dict(groups)}
    form.describe(facts)
    if ranks:
        known = np.concatenate(ranks)
        facts["target_in_top"] = {str(top): float(np.mean(known < top)) for top in _TOPS}
    return facts
