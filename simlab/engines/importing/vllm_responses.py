"""Read vLLM's responses under `--per-request-spec-decode-metrics detailed`, which count each verify step in order.

The first token comes from the prefill and is in no step. vLLM counts the last step whole, though the output may end
within it, and leaves out the steps that had no draft.

- `per_step_drafted`, `per_step_accepted`: Each entry is one round. The prefill's token is in no round, and the last
  round is counted whole, so `recorded` gives vLLM's own `mean_acceptance_length`.
- `per_step_verified`: If vLLM verified fewer tokens than were drafted, that number becomes the round's `drafted`. The
  drafter is still charged for them all.
- `usage.completion_tokens`: vLLM does not list steps that had no draft, so tokens that no listed step explains are put
  down to those. They become empty rounds, spread evenly, which lower the tokens a round. Their count is too low by
  however far the last round overshot the output.
- `prompt_token_ids`, `token_ids`: They become the prompt and the output, on which `--drafter lookup` is exact. Ask for
  them with `"return_token_ids": true`, and do not stream.
"""

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_REQUEST_TOKENS
from simlab.core.notes import notify
from simlab.core.records import OnDamage, count
from simlab.engines.importing.entry import LoggedRequest, run_of
from simlab.traces.forms.rounds import round_counts

ORIGIN = "vLLM"
_COUNTS = ("per_step_accepted", "per_step_drafted", "num_spec_steps")
_IDS = ("custom_id", "question_id", "id", "request_id")
_DETAILED = "Start vLLM with --per-request-spec-decode-metrics detailed"


def matches(path: Path, head: str) -> bool:
    return any(f"{key}{quote}" in head for key in _COUNTS for quote in "\"'") and "{" in head


def _responses(value: Any, around: ChainMap[str, Any]) -> Iterator[ChainMap[str, Any]]:
    """Yield each response's counts, backed by the fields of the objects around them, such as a batch's envelope."""
    if isinstance(value, list):
        for item in (item for item in value if isinstance(item, dict)):
            yield from _responses(item, around)
    elif isinstance(value, dict):
        fields = around.new_child(value)
        if value.keys() & set(_COUNTS):
            yield fields
            return
        nested = (item for item in value.values() if isinstance(item, dict | list))
        inner = [response for item in nested for response in _responses(item, fields)]
        is_whole_response = value.get("choices") and value.get("usage") and "chunk" not in str(value.get("object"))
        yield from inner or ([fields] if is_whole_response else [])


def _steps(fields: Mapping[str, Any], where: str) -> list[dict[str, int]]:
    lists = {name: fields.get(f"per_step_{name}") for name in ("drafted", "accepted", "verified")}
    if lists["accepted"] is None and lists["drafted"] is None:
        if fields.get("num_spec_steps") == 0:
            return []
        raise SimlabError(f"{where} has totals, but no per_step_accepted. {_DETAILED}.")
    lists["verified"] = lists["verified"] or lists["drafted"]
    columns = [values for values in lists.values() if isinstance(values, list)]
    if len(columns) < 3 or len(set(map(len, columns))) > 1:
        raise SimlabError(f"{where}: per_step_accepted and per_step_drafted must be lists of one length.")
    steps = []
    for number, (proposed, accepted, verified) in enumerate(zip(*columns), 1):
        # vLLM may verify less than was proposed. The drafter is charged for the proposed, the target for the verified.
        place = f"{where}, step {number}"
        step = {"drafted": count(verified, "per_step_verified", place), "accepted": count(accepted, "accepted", place)}
        steps.append(step | ({"proposed": count(proposed, "drafted", place)} if proposed != verified else {}))
        round_counts(step, place)
    totals = {"num_spec_steps": len(steps), "num_accepted_draft_tokens": sum(step["accepted"] for step in steps)}
    for name, total in totals.items():
        if fields.get(name) is not None and count(fields[name], name, where) != total:
            raise SimlabError(f"{where}: its {name} is {fields[name]}, but its steps give {total}.")
    return steps


def _with_undrafted(steps: list[dict[str, int]], missing: int) -> list[dict[str, int]]:
    """Add the steps that had no draft. vLLM does not report their places, so spread them before the last round."""
    if not steps:
        return [{"drafted": 0, "accepted": 0}] * missing
    rounds = []
    for index, step in enumerate(steps):
        gap = missing * (index + 1) // len(steps) - missing * index // len(steps)
        rounds += [*[{"drafted": 0, "accepted": 0}] * gap, step]
    return rounds


def _request(fields: Mapping[str, Any], where: str) -> tuple[dict[str, Any], int]:
    """Return the request, and the number of its steps that had no draft."""
    steps, usage, choices = _steps(fields, where), fields.get("usage"), fields.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    prompt = fields.get("prompt_token_ids") or choice.get("prompt_token_ids")
    output = choice.get("token_ids") or fields.get("token_ids")
    stated = (usage if isinstance(usage, dict) else fields).get("completion_tokens")
    tokens = len(output) if stated is None and isinstance(output, list) else stated
    if tokens is None:
        return {"rounds": steps}, 0
    tokens, emitted = count(tokens, "completion_tokens", where), sum(step["accepted"] + 1 for step in steps)
    if tokens > MAX_REQUEST_TOKENS:
        raise SimlabError(f"{where}: {tokens:,} tokens are over the limit of {MAX_REQUEST_TOKENS:,} a request.")
    if steps and tokens <= emitted - steps[-1]["accepted"] - 1:
        raise SimlabError(f"{where}: its steps emit {emitted} tokens, but the response has only {tokens}.")
    missing = max(tokens - 1 - emitted, 0)
    request = {"completion_tokens": tokens, "rounds": _with_undrafted(steps, missing)}
    if isinstance(prompt, list) and isinstance(output, list) and len(output) == tokens:
        request |= {"prompt": prompt + output[:1], "output": output[1:]}
    return request, missing


def _entries(path: Path, on_damage: OnDamage) -> Iterator[LoggedRequest]:
    from simlab.engines.text import json_objects  # Other formats need not wait for this import.

    names: Counter[str] = Counter()
    lacking = undrafted = 0
    for where, outermost in json_objects(path, *_COUNTS, "usage", on_damage=on_damage):
        for fields in _responses(outermost, ChainMap()):
            if not fields.keys() & set(_COUNTS):
                lacking += 1
                continue
            try:
                request, missing = _request(fields, where)
            except SimlabError as error:
                on_damage(error)
                continue
            name = str(next((fields[key] for key in _IDS if fields.get(key) is not None), names.total() + 1))
            names[name] += 1
            undrafted += missing
            request |= {"id": name if names[name] == 1 else f"{name}#{names[name]}"}
            request |= {"group": fields.get("group") or fields.get("category")}
            model = fields.get("model") if isinstance(fields.get("model"), str) else None
            header = {"kind": "rounds", "target": model, "origin": ORIGIN}
            if request["rounds"]:  # Otherwise the prefill gave the request's one token.
                length = f"k{fields['num_spec_tokens']}" if fields.get("num_spec_tokens") else ""
                run = run_of(path, "-".join(filter(None, (Path(model or "").name, length))))
                yield LoggedRequest(run, header, where, request)
    if lacking:
        notify(
            "metrics-missing",
            f"{path}: left out {lacking} responses with no speculative metrics. vLLM gives them only where n is 1.",
            path,
        )
    if undrafted:
        notify(
            "undrafted-steps",
            f"{path}: {undrafted:,} steps drafted nothing. vLLM does not list those; "
            "they follow from the token counts.",
            path,
        )


def read(path: Path, on_damage: OnDamage) -> Iterator[LoggedRequest]:
    """Yield the responses. Those of one model and length make a run, in a file or a folder of one-response files."""
    entries = _entries(path, on_damage)
    first = list(itertools.islice(entries, 2))
    if len(first) == 1:
        [entry], folder = first, path.absolute().parent
        name = entry.run[1] if entry.request["id"] == "1" else entry.request["id"]  # The file names a lone response.
        first = [entry._replace(run=(str(folder), folder.name, entry.run[2]), request=entry.request | {"id": name})]
    return itertools.chain(first, entries)
