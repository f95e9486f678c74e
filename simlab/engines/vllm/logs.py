"""Read vLLM's `bench serve` results, its offline example's summary, its responses, and its /metrics page."""

import bisect
from dataclasses import replace
from itertools import accumulate, zip_longest
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.core.records import count, counts, number
from simlab.engines.bench_serve import RATES, Result, read_results
from simlab.engines.counters import Page, page_runs
from simlab.engines.run import Run
from simlab.engines.text import json_objects, labelled, log_lines, nested_objects, summaries
from simlab.engines.vllm.server import STARTUP_MARKS, merge_settings, startup_settings, with_settings

_COUNTS = ("spec_decode_num_drafts", "spec_decode_draft_tokens", "spec_decode_accepted_tokens")
_OFFLINE_COUNTS = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
_RESPONSE_COUNTS = ("num_spec_steps", "num_draft_tokens", "num_accepted_draft_tokens")
_RESPONSE_KEYS = ("num_spec_steps", "generation_time_ms")


def _bench_run(result: Result, k: int | None) -> Run:
    fields, source = result.fields, result.source
    if not any(key.startswith("spec_decode_") and value not in (None, []) for key, value in fields.items()):
        return result.run_without_counts(k)
    result.need(*_COUNTS)
    rounds, drafted, accepted = (result.count(key) or 0 for key in _COUNTS)
    rates = fields[RATES] if isinstance(fields.get(RATES), list) else ()
    run = replace(
        result.timed_run(),
        rounds=rounds,
        drafted=drafted,
        accepted=accepted,
        position_rates=tuple(number(rate, "a per-position rate", source) for rate in rates),
        verified=result.count("spec_decode_verified_tokens"),
        requests=result.count("completed"),
    )
    generated = result.count("total_output_tokens")
    if generated is None and 1.02 < result.chunk_tokens < 0.8 * run.acceptance_length:  # Many steps had no draft.
        generated = round(accepted / (result.chunk_tokens - 1)) + accepted + (run.requests or 0)
    return run.with_tokens(generated)


def _settings_before(path: PathLike, places: list[int]) -> list[dict[str, Any]]:
    """Return, for each of these line numbers, the settings that the file has stated above that line."""
    starts: list[int] = []
    stated: list[dict[str, Any]] = [{}]
    for line in log_lines(path, *STARTUP_MARKS) if any(places) else ():
        if (settings := startup_settings(line)) is not None:
            starts.append(line.at)
            stated.append(merge_settings(stated[-1], settings))
    return [stated[bisect.bisect_left(starts, place)] for place in places]


def read_bench(path: PathLike, k: int | None) -> list[Run]:
    results, runs = read_results(path, "vllm"), []
    for result, settings in zip(results, _settings_before(path, [result.at for result in results])):
        run = with_settings(_bench_run(result, settings.get("stated_k") or k), settings)
        if settings and not run.speculates:
            run = run.with_caveat(
                f"{run.source} logs no drafts, but stands under a server that was started to speculate. Check that "
                "it had speculation off."
            )
        runs.append(run)
    return runs


def _offline_run(fields: dict[str, float], source: str) -> Run:
    if missing := [name for name in _OFFLINE_COUNTS if name not in fields]:
        raise SimlabError(f"{source}: the summary lacks {missing[0]}. Is it cut short?")
    rounds, drafted, accepted = (fields[name] for name in _OFFLINE_COUNTS)
    rates = [value for name, value in fields.items() if name.startswith("acceptance at")] if drafted else []
    # The rates have two decimals, so they are scaled to the exact counts, unless rounding cannot be the cause.
    if sum(rates) and rounds and abs(sum(rates) - accepted / rounds) <= 0.005 * len(rates):
        scale = accepted / rounds / sum(rates)
        rates = [min(rate * scale, 1) for rate in rates]
    run = Run("vllm", source, rounds, drafted, accepted, tuple(rates))
    return run.with_tokens(fields.get("total_num_output_tokens"))


def read_offline(path: PathLike, k: int | None) -> list[Run]:
    """Return a run for each summary that vLLM's offline example printed. A summary has no times."""
    labels = ["total_num_output_tokens", *_OFFLINE_COUNTS, r"acceptance at token \d{1,4}"]
    found = labelled(path, labels, "num_", "acceptance")
    blocks = summaries(path, ((at, label, number(value, label, f"{path}, line {at}")) for at, label, value in found))
    blocks = [(where, fields) for where, fields in blocks if len(fields.keys() & _OFFLINE_COUNTS) > 1]
    return [_offline_run(fields, where if len(blocks) > 1 else str(path)) for where, fields in blocks]


def _figures(response: dict[str, Any]) -> dict[str, Any]:
    """Return a response's fields, usage and metrics as one mapping. The metrics may have been saved alone."""
    for key in ("usage", "metrics", "speculative_decoding"):
        response = response | response[key] if isinstance(response.get(key), dict) else response
    return response


def _is_response(fields: dict[str, Any]) -> bool:
    figures = _figures(fields)
    return "num_spec_steps" in figures or bool("mean_itl_ms" in figures and figures.get("generation_time_ms"))


def _response_run(responses: list[dict[str, Any]], source: str) -> Run:
    def total(key: str) -> float | None:
        values = [response.get(key) for response in responses]
        return None if None in values else sum(number(value, key, source) for value in values)

    first, tokens, total_ms = responses[0], total("completion_tokens"), total("generation_time_ms")
    run = Run("vllm", source, requests=len(responses))
    if "num_spec_steps" not in first:
        steps = (tokens or 0) - len(responses)
        return run.with_step_ms(total_ms / steps) if total_ms and steps > 0 else run
    rounds, drafted, accepted = map(total, _RESPONSE_COUNTS)
    if rounds is None or drafted is None or accepted is None:
        raise SimlabError(f"{source}: each response needs {', '.join(_RESPONSE_COUNTS)}. Save them whole.")
    k = count(first.get("num_spec_tokens") or 0, "num_spec_tokens", source)
    run = replace(run, rounds=rounds, drafted=drafted, accepted=accepted, verified=total("num_verified_draft_tokens"))
    # Entry i of a histogram counts the rounds that accepted i tokens.
    lists = [one for response in responses if isinstance(one := response.get("acceptance_histogram"), list)]
    ended_at = [
        sum(column) for column in zip_longest(*(counts(one, "a histogram", source) for one in lists), fillvalue=0)
    ]
    if rounds and sum(ended_at) == rounds:
        run = replace(run, position_rates=tuple(reached / rounds for reached in accumulate(ended_at[:0:-1]))[::-1])
    run = replace(run, stated_k=min(k, MAX_DRAFT_TOKENS)).with_tokens(tokens)
    return run.with_step_ms(total_ms / run.steps) if total_ms and run.steps else run


def read_responses(path: PathLike, k: int | None) -> list[Run]:
    """Return a run for each model and draft length in responses that hold their request's metrics."""
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for _, fields in json_objects(path, *_RESPONSE_KEYS):
        for figures in map(_figures, nested_objects(fields, _is_response)):
            length = str(figures.get("num_spec_tokens")) if "num_spec_steps" in figures else ""
            groups.setdefault((str(figures.get("model") or ""), length), []).append(figures)
    return [replace(_response_run(group, str(path)), model=model or None) for (model, _), group in groups.items()]


def page_run(page: Page, k: int | None) -> Run | None:
    """Return the run that a page counts. vLLM observes the latency between tokens once a step."""
    totals, generated = page.totals, page.totals.get("generation_tokens")
    requests = totals.get("time_to_first_token_seconds_count", totals.get("request_success"))
    latency = "inter_token_latency" if "inter_token_latency_seconds_sum" in totals else "time_per_output_token"
    seconds, steps = totals.get(f"{latency}_seconds_sum"), totals.get(f"{latency}_seconds_count")
    if page.has_drafts:
        run = replace(page.run(k), requests=int(requests) if requests else None).with_tokens(generated)
    elif seconds and steps and generated:
        if generated - (requests or 0) > 1.1 * steps:
            raise SimlabError(
                f"{page.source} has {generated / steps:.2f} tokens a step, so its server speculated, but it lacks the "
                "vllm:spec_decode counters. Save the whole page."
            )
        run = Run("vllm", page.source)
    else:
        return None
    if not (seconds and steps):
        return run
    run = run.with_step_ms(1000 * seconds / steps)
    since_start = (
        f"The time in {page.source} is the mean since the server's start, at whatever load it had. Two pages give the "
        "window between them."
    )
    return run if page.is_window else run.with_caveat(since_start)


def read_metrics(path: PathLike, k: int | None) -> list[Run]:
    return page_runs(path, "vllm", page_run, k)
