"""Read the results of trtllm-bench and aiperf. Each is put in the terms of `vllm bench serve`, and read as that is."""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.core.records import number
from simlab.drafters.methods import method_name
from simlab.engines.bench_serve import Result
from simlab.engines.figures import run_from_figures, run_from_length
from simlab.engines.run import Run
from simlab.engines.text import json_objects, labelled, log_lines, nested_objects, sources, stated, summaries

Figures = dict[str, float]  # These are a result's means, under the names that the tables below give them.

_TRTLLM = {  # Each figure has a label in the text, and a key in the JSON.
    "requests": ("number of requests", "num_requests"),
    "in_flight": ("number of concurrent requests", "avg_num_concurrent_requests"),
    "prompt_tokens": ("average input length (tokens)", "avg_input_length"),
    "output_tokens": ("average output length (tokens)", "avg_output_length"),
    "tok_s": ("total output throughput (tokens/sec)", "system_output_throughput_tok_s"),
    "latency_ms": ("average request latency (ms)", "avg_request_latency_ms"),
    "first_token_ms": ("average time-to-first-token [ttft] (ms)", "avg_ttft_ms"),
    "token_ms": ("average time-per-output-token [tpot] (ms)", "avg_tpot_ms"),
    "rate": ("[dar] average", "draft_acceptance_rate_percentiles"),
    "length": ("[al] average", "acceptance_length_percentiles"),
    "older_length": ("[ar] average", "acceptance_percentiles"),  # Older versions call the tokens a round a rate.
}
_TRTLLM_METHODS = {"draft_target": "draft_model", "drafttarget": "draft_model", "eagle": "eagle3"}

_AIPERF = {  # These are both the rows' labels and the keys of the JSON. Of two for one figure, the later counts.
    "request_count": "requests",
    "request_throughput": "requests_per_s",
    "input_sequence_length": "prompt_tokens",
    "output_sequence_length": "output_tokens",
    "output_token_throughput": "tok_s",
    "request_latency": "latency_ms",
    "time_to_first_token": "first_token_ms",
    "time_to_second_token": "second_token_ms",
    "inter_token_latency": "token_ms",  # This is a token's time. vLLM's figure of the same name is a chunk's.
    "inter_chunk_latency": "chunk_ms",
    "acceptance_rate": "rate",
    "draft_acceptance_rate": "rate",
    "overall_draft_acceptance_rate": "rate",
    "acceptance_length": "length",
    "token_weighted_acceptance_length": "length",
    "total_spec_decode_steps": "rounds",
    "total_draft_tokens": "drafted",
    "total_accepted_draft_tokens": "accepted",
}
_UNITS = {"ns": 1e-6, "us": 1e-3, "s": 1e3, "sec": 1e3, "%": 0.01}  # These lead to milliseconds, or to a share.
_LABEL_COLUMN, _MEAN_COLUMN = re.compile(r"\b(?:metric|statistic)s?\b"), re.compile(r"\b(?:avg|mean|average|value)\b")
_RULES = str.maketrans("│┃", "||")
_NEARLY_FULL = 0.9


def _concurrency(figures: Figures) -> int | None:
    """Return the limit on the requests in flight. Their mean falls a little short, as the last ones end alone."""
    mean = figures.get("in_flight") or figures.get("requests_per_s", 0) * figures.get("latency_ms", 0) / 1000
    if "limit" in figures or "request_rate" in figures or not mean:
        return round(figures.get("limit", 0)) or None
    usual = 2 ** max(math.ceil(math.log2(mean) - 0.02), 0)
    return usual if mean >= _NEARLY_FULL * usual else max(round(mean), 1)


def _result(figures: Figures, source: str) -> Result:
    requests, outputs, first_ms = (figures.get(name) for name in ("requests", "output_tokens", "first_token_ms"))
    token_ms, load = figures.get("token_ms"), _concurrency(figures)
    if token_ms is None and outputs and outputs > 1 and "latency_ms" in figures:
        token_ms = (figures["latency_ms"] - (first_ms or 0)) / (outputs - bool(first_ms))
    if token_ms is None:
        raise SimlabError(f"{source}: the result lacks the time of a token. Keep all of it, and run with --streaming.")
    fields = {
        "mean_tpot_ms": token_ms,
        # Among other requests, the second token waits for their prefills.
        "mean_itl_ms": figures.get("chunk_ms") or (figures.get("second_token_ms") if load == 1 else None),
        "mean_ttft_ms": first_ms,
        "max_concurrency" if "limit" in figures else "concurrency": load,
        "request_rate": figures.get("request_rate"),
        "output_throughput": figures.get("tok_s"),
    }
    if requests and outputs:
        fields |= {"completed": round(requests), "total_output_tokens": round(requests * outputs)}
        fields["total_input_tokens"] = round(requests * figures.get("prompt_tokens", 0)) or None
        fields["duration"] = requests * outputs / figures["tok_s"] if figures.get("tok_s") else None
    return Result(0, source, {key: value for key, value in fields.items() if value is not None})


def _run(figures: Figures, source: str, engine: str, k: int | None) -> Run:
    """Return a result's run. Its counts give the draft length, if every draft had the same."""
    result, length, rate = _result(figures, source), figures.get("length"), figures.get("rate")
    run = replace(result.timed_run(), engine=engine)
    if "token_ms" not in figures and "first_token_ms" not in figures:
        run = run.with_caveat(f"{source} did not stream, so its time holds the prefill. That understates a speedup.")
    if {"rounds", "drafted", "accepted"} <= figures.keys():
        counts: dict[str, Any] = {name: figures[name] for name in ("rounds", "drafted", "accepted")}
        return replace(run, **counts, requests=result.count("completed")).with_tokens(
            result.count("total_output_tokens")
        )
    if not length and rate is None and (figures.keys() & {"rounds", "drafted", "accepted"}):
        raise SimlabError(f"{source} has only some of its counts of drafts. Is it cut short?")
    if not length and rate is None:
        return replace(result.run_without_counts(k), engine=engine) if "mean_itl_ms" in result.fields else run
    # The figures have two decimals, so the length is taken from them only where one whole number fits.
    if not k and length and rate and rate > 0.005:
        fitting = range(math.ceil((length - 1.02) / (rate + 0.005)), math.floor((length - 0.98) / (rate - 0.005)) + 1)
        k = fitting[0] if fitting and fitting[0] == fitting[-1] else None
    if k:
        counted = run_from_figures(source, k, tokens_per_round=length, acceptance_rate=rate)
    elif length:
        counted = run_from_length(Run(engine, source), length, None)
    else:
        raise SimlabError(f"{source} has an acceptance rate, but lacks the draft length. Give --k.")
    kept = {name: getattr(counted, name) for name in ("rounds", "drafted", "accepted", "stated_k")}
    return replace(run, **kept).with_caveat(counted.caveat, *counted.assumed)


def _trtllm_reports(path: PathLike) -> Iterator[tuple[str, Figures, str]]:
    """Yield the place, the figures and the mode of speculation of each report, in JSON or as text."""
    for where, fields in json_objects(path, "avg_num_concurrent_requests"):
        for report in nested_objects(fields, lambda inner: "request_info" in inner):
            flat = {key: value for part in report.values() if isinstance(part, dict) for key, value in part.items()}
            given = {name: flat[key] for name, (_, key) in _TRTLLM.items() if flat.get(key) is not None}
            means = {name: value.get("average") if isinstance(value, dict) else value for name, value in given.items()}
            yield where, {name: number(mean, name, where) for name, mean in means.items()}, str(flat.get("mode") or "")
    names = {label: name for name, (label, _) in _TRTLLM.items()}
    entries = labelled(path, list(map(re.escape, names)), "number of", "average", "total output")
    for line in log_lines(path, "decoding statistics") if entries else ():
        entries.append((line.at, "", "".join(re.findall(r"statistics \((\w+)", line.text)) or "unknown"))
    named = ((at, names.get(label, "mode"), value) for at, label, value in sorted(entries))
    for where, texts in summaries(path, named):
        if texts.keys() & {"in_flight", "token_ms", "length"}:  # Other programs print some of these labels too.
            mode = texts.pop("mode", "")
            yield where, {name: number(value, _TRTLLM[name][0], where) for name, value in texts.items()}, mode


def read_trtllm(path: PathLike, k: int | None) -> list[Run]:
    reports, runs = list(_trtllm_reports(path)), []
    for (_, figures, mode), source in zip(reports, sources(path, [where for where, *_ in reports])):
        if "older_length" in figures:
            figures["length"] = figures["older_length"]
        if mode and not figures.get("length"):
            raise SimlabError(f"{source} speculated, but lacks its '[AL] AVERAGE' line. Is it cut short?")
        mode = re.sub(r"\W", "", mode.lower())
        method = None if mode in ("", "unknown", "auto") else _TRTLLM_METHODS.get(mode) or method_name(mode)
        runs.append(replace(_run(figures, source, "trtllm", k), method=method))
    return runs


def _aiperf_figures(rows: dict[str, tuple[Any, str]], where: str) -> Figures:
    """Return the figures in these rows, each of which is a mean and its unit."""
    figures = {}
    for key, name in _AIPERF.items():
        value, unit = rows.get(key) or rows.get(f"spec_decode_{key}") or (None, "")
        if value is not None and str(value).lower() not in ("n/a", "-", ""):
            unit = "%" if str(value).endswith("%") else unit
            figures[name] = number(str(value).removesuffix("%"), key, where) * _UNITS.get(unit.lower(), 1)
            if name == "rate" and not unit and figures[name] > 1:
                figures[name] /= 100
    return figures


def _is_header(text: str) -> bool:
    return len(text) < 400 and bool(_LABEL_COLUMN.search(text) and _MEAN_COLUMN.search(text))


def _cells(line: str, separator: str) -> list[str]:
    line = line[:2000].translate(_RULES)
    cells = next(csv.reader([line], delimiter=separator), []) if separator else re.split(r"\s{2,}", line.strip())
    return [cell.strip(" *`").lower() for cell in cells]


def _aiperf_rows(path: PathLike) -> list[tuple[int, str, str]]:
    """Return the line, label and mean of each row under a header with one column of metrics and one of means."""
    rows: list[tuple[int, str, str]] = []
    separator, columns = "", list[int]()
    for line in log_lines(path, "") if any(log_lines(path, "metric", "statistic", fits=_is_header)) else ():
        if _is_header(line.text):
            separator = next((mark for mark in "|\t;," if mark in line.raw.translate(_RULES)), "")
            names = _cells(line.raw, separator)
            columns = [
                at for kind in (_LABEL_COLUMN, _MEAN_COLUMN) for at, name in enumerate(names) if kind.fullmatch(name)
            ]
        elif len(columns) == 2 and len(cells := _cells(line.raw, separator)) > max(columns):
            label, mean = (cells[at] for at in columns)
            if rows and not mean and "│" in line.raw:  # A narrow console has wrapped the label.
                rows[-1] = rows[-1][0], f"{rows[-1][1]} {label}"[:200], rows[-1][2]
            else:
                rows.append((line.at, label, mean))
    return rows


def _aiperf_results(path: PathLike) -> Iterator[tuple[str, Figures]]:
    for where, fields in json_objects(path, "inter_token_latency"):
        for result in nested_objects(fields, lambda inner: isinstance(inner.get("inter_token_latency"), dict)):
            rows = {
                key: (row.get("avg"), str(row.get("unit") or ""))
                for key, row in result.items()
                if isinstance(row, dict)
            }
            figures = _aiperf_figures(rows, where)
            for name, key in (("limit", "concurrency"), ("request_rate", "request_rate"), ("request_rate", "rate")):
                for phase in nested_objects(result.get("input_config"), lambda inner, key=key: bool(inner.get(key))):  # type: ignore[misc]
                    figures[name] = number(phase[key], key, where)  # The last phase is the measured one.
            yield where, figures
    entries: list[tuple[int, str, tuple[Any, str]]] = []
    for at, label, mean in _aiperf_rows(path):
        name, _, unit = label.partition("(")
        if re.search("tpot|per output token", label):  # Then the table is another program's, and its latency a chunk's.
            return
        if (key := "_".join(re.findall("[a-z]+", name))) in _AIPERF:
            entries.append((at, key, (mean, unit.strip(" )"))))
    tables = [(where, rows) for where, rows in summaries(path, entries) if "inter_token_latency" in rows]
    command = (
        " ".join(line.raw for line in log_lines(path, "--concurrency", "--request-rate")) if len(tables) == 1 else ""
    )
    flags = {"limit": stated(command, "concurrency"), "request_rate": stated(command, "request_rate")}
    load = {name: float(value) for name, value in flags.items() if value and re.fullmatch(r"\d{1,6}(\.\d+)?", value)}
    yield from ((where, _aiperf_figures(rows, where) | load) for where, rows in tables)


def read_aiperf(path: PathLike, k: int | None) -> list[Run]:
    """Return a run for each result of aiperf, or of genai-perf before it. Neither names the engine that it measured."""
    results = [(where, figures) for where, figures in _aiperf_results(path) if "token_ms" in figures]
    named = sources(path, [where for where, _ in results])
    return [_run(figures, source, "", k) for (_, figures), source in zip(results, named)]
