"""The data of the page's viewer, which shows one request's text under two policies."""

import itertools
from typing import Any

import numpy as np
from jinja2.utils import htmlsafe_json_dumps

from simlab.simulation.statistics.comparison import Comparison
from simlab.simulation.sweeps.job import Job
from simlab.simulation.sweeps.scoring import Scorer
from simlab.simulation.sweeps.trajectory import Span, row_group_spans

_REQUESTS = 32
_SPANS = 1500  # No more are shown of one request under one policy.
_SPAN_TOKENS = 2  # A span holds about this many.
_PROMPT_TOKENS = 1000  # Of a longer prompt, only the start and the end are shown.
_TOKEN_BYTES = 8  # A token takes at least about this much under one policy.


def _size(value: Any) -> int:
    return len(htmlsafe_json_dumps(value))


def _prompt(tokens: list[int], names: dict[int, str]) -> str:
    def text(part: list[int]) -> str:
        return "".join(names.get(token, f"[{token}]") for token in part)

    if len(tokens) <= _PROMPT_TOKENS:
        return text(tokens)
    half = _PROMPT_TOKENS // 2
    return f"{text(tokens[:half])}\n[{len(tokens) - 2 * half:,} tokens are not shown]\n{text(tokens[-half:])}"


def _shown(spans: list[Span], budget_bytes: int) -> dict[str, Any]:
    """Encode the spans that fit the budget, each as the first letter of its kind and then its text."""
    texts = [span.kind[0] + span.text for span in spans[:_SPANS]]
    if _size(texts) > budget_bytes:
        texts = texts[: sum(size <= budget_bytes for size in itertools.accumulate(map(_size, texts)))]
    return {"spans": texts, "cut": len(texts) < len(spans)}


def _first_shown(comparison: Comparison, requests: list[dict[str, Any]]) -> list[int]:
    """Return the request and the two policies to open on: static, and the fastest policy that differs from it."""
    rows = comparison.methods.itertuples()
    order = {row.Index: (row.role != "static", row.role == "bound", -row.speedup) for row in rows}
    static, *others = sorted(range(len(requests[0]["runs"])), key=lambda at: order.get(at, (True, True, 0)))
    for other, (place, request) in itertools.product(others, enumerate(requests)):
        if request["runs"][static]["spans"] != request["runs"][other]["spans"]:
            return [place, static, other]
    return [0, static, [*others, static][0]]


def viewer_data(comparison: Comparison, job: Job, budget_bytes: int) -> dict[str, Any]:
    """Return as many of the first requests as fit the budget, under each policy's best setting."""
    scorer, specs = Scorer(job, comparison.trace.row_group(0), 0), comparison.methods["policy"].tolist()
    if len(specs) == 1:  # With no other policy, another fixed length stands beside the best.
        specs += [spec for spec in comparison.sweep["policy"] if spec not in specs][:1]
    row_group, share_bytes = scorer.row_group, budget_bytes // len(specs)
    least_bytes = np.cumsum(np.minimum(row_group.tokens[:_REQUESTS], _SPAN_TOKENS * _SPANS)) * _TOKEN_BYTES
    rows = range(max(1, int((least_bytes <= share_bytes).sum())))
    requests: list[dict[str, Any]] = [
        {
            "name": " / ".join(filter(None, (group, name))),
            "prompt": _prompt(row_group["prompt"].row(row).tolist(), row_group.header.token_text),
            "tokens": int(row_group.tokens[row]),
            "runs": [],
        }
        for row, name, group in zip(rows, row_group.ids, row_group.groups)
    ]
    places = {spec: place for place, spec in enumerate(comparison.sweep["policy"])}
    for spec in specs:
        spans = row_group_spans(scorer, comparison.policies[spec], rows, _SPANS + 1)
        rounds = np.diff(scorer.rounds(comparison.policies[spec]).offsets)
        speedups = comparison.plain_ms / comparison.request_ms[places[spec]]
        for row, request in enumerate(requests):
            counts = {"rounds": int(rounds[row]), "speedup": round(float(speedups[row]), 4)}
            request["runs"].append(counts | _shown(spans[row], share_bytes))
    count = max(1, sum(size <= budget_bytes for size in itertools.accumulate(map(_size, requests))))
    return {
        "policies": specs,
        "fidelities": comparison.sweep["fidelity"].iloc[[places[spec] for spec in specs]].tolist(),
        "first": _first_shown(comparison, requests[:count]),
        "requests": requests[:count],
        "total": len(comparison.trace),
    }
