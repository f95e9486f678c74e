"""Reads outputs that were already made, from a trace or from a file of completions."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from simlab.core import bundled
from simlab.core.completions import read_completions
from simlab.core.errors import SimlabError
from simlab.core.records import first_line, is_parquet
from simlab.core.tokens import Tokenized, token_texts
from simlab.recording.plan import Item
from simlab.recording.workload import Workload
from simlab.traces import Trace, TraceLike, load_trace
from simlab.traces.native import has_header

# These keys of a trace's header describe its outputs, and so hold for any other drafter on them.
_KEPT_KEYS = ("prompts", "temperature", "top_p", "top_k", "seed", "retokenised", "chat_template_kwargs")


def as_trace(source: TraceLike) -> Trace | None:
    """Return `source` as a trace, or None if it is a file of prompts with completions."""
    if isinstance(source, Trace):
        return source
    path = bundled.locate("file of completions", source, bundled.traces())
    is_trace = has_header(path) if is_parquet(path) else '"simlab_trace"' in first_line(path)
    return load_trace(source) if is_trace else None


def _from_trace(trace: Trace, vocabulary: Tokenized, limit: int | None) -> list[Item]:
    sample = dict(itertools.islice(trace.header.token_text.items(), 0, None, 7))
    texts = token_texts(vocabulary.tokenizer, sample)
    differing = [index for index, text in sample.items() if texts[index] != text]
    if len(differing) > len(sample) / 10:
        index = differing[-1]
        raise SimlabError(
            f"{trace.source} and '{vocabulary.name}' have different tokenizers: id {index} is {sample[index]!r} in one "
            f"and {texts[index]!r} in the other."
        )
    requests = list(itertools.islice(trace.requests(), limit))
    if not all(request.get("prompt") and request.get("output") for request in requests):
        raise SimlabError(f"{trace.source} lacks the token ids of its prompts or outputs, so no drafter can follow it.")
    turns = [turn if type(turn := request.get("turn")) is int and turn > 1 else 1 for request in requests]
    return [Item(r["id"], r.get("group"), r["prompt"], r["output"], turn) for r, turn in zip(requests, turns)]


class Outputs(NamedTuple):
    items: list[Item]
    eos: list[int]
    max_new_tokens: int
    origin: dict[str, Any]  # These header fields tell where the outputs came from.


def outputs(source: TraceLike, vocabulary: Tokenized, eos: list[int], workload: Workload) -> Outputs:
    """Return the requests of a `Trace` or of a file of completions. `eos` serves for the latter, which names none."""
    max_new_tokens = workload.max_new_tokens
    if isinstance(trace := source, Trace):
        if workload.chat_template_kwargs:
            raise SimlabError("A trace's prompts are token ids already, so --chat-template-kwargs cannot change them.")
        items, eos = _from_trace(trace, vocabulary, workload.limit), trace.header.eos
        max_new_tokens = max_new_tokens or trace.header.max_new_tokens
        kept = (*_KEPT_KEYS, "shard") if len(items) == len(trace) else _KEPT_KEYS
        origin = {"completions": trace.name} | {k: v for k, v in trace.header.fields().items() if k in kept}
    else:
        path, encoder = Path(str(source)), workload.encoder(vocabulary)
        saved = read_completions(workload.read(path), path, encoder, eos)
        items = [Item(one.request.id, one.request.group, one.prompt, one.output) for one in saved]
        retokenised = sum(one.was_text for one in saved)
        origin = {"completions": path.name, "retokenised": retokenised} | encoder.header_fields()
    budget = max_new_tokens or max(len(item.output) for item in items)
    for item in items:
        end = next((index + 1 for index, token in enumerate(item.output) if token in eos), budget)
        item.output = item.output[: min(end, budget)]
        if not item.output or max(item.prompt + item.output) >= vocabulary.vocab_size:
            raise SimlabError(f"Request '{item.id}' has no output, or token ids that '{vocabulary.name}' lacks.")
    return Outputs(items, eos, budget, origin)
