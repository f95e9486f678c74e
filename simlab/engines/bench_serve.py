"""Read the 'Serving Benchmark Result', as text or JSON. vLLM's and SGLang's load generators share its layout."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.core.records import count, number
from simlab.engines.conditions import OUTPUT_TOKENS, PROMPT_TOKENS, REQUEST_RATE, UNLIMITED
from simlab.engines.figures import run_from_length
from simlab.engines.run import Run, Streaming
from simlab.engines.text import json_objects, labelled, log_lines, sources

RATES = "spec_decode_per_position_acceptance_rates"
_KEYS = {  # Each label of the text maps to its key in the JSON.
    "successful requests": "completed",
    "maximum request concurrency": "max_concurrency",
    "max request concurrency": "max_concurrency",
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "concurrency": "concurrency",
    "output token throughput (tok/s)": "output_throughput",
    "mean e2e latency (ms)": "mean_e2e_latency_ms",
    "mean ttft (ms)": "mean_ttft_ms",
    "mean tpot (ms)": "mean_tpot_ms",
    "mean itl (ms)": "mean_itl_ms",
    "median itl (ms)": "median_itl_ms",
    "accept length": "accept_length",
    "acceptance rate (%)": "spec_decode_acceptance_rate",
    "acceptance length": "spec_decode_acceptance_length",
    "drafts": "spec_decode_num_drafts",
    "draft tokens": "spec_decode_draft_tokens",
    "accepted tokens": "spec_decode_accepted_tokens",
    "verified tokens": "spec_decode_verified_tokens",
}
_MARKS = ("request", "tokens", "concurrency", "(ms)", "accept", "drafts", "position", "duration", "throughput")
_RATE = re.compile(r"(?:traffic request rate|request rate configured \(rps\)) ?[:|] ?(inf|\d[\d.,]*)")
_RESULT_KEYS = ("mean_tpot_ms", "mean_e2e_latency_ms", "spec_decode_num_drafts")
# These are tokens per streamed chunk. A buffering parser explains a little over 1, and --stream-interval far more.
_PLAIN_CHUNK, _SPECULATIVE_CHUNK, _LARGEST_CHUNK = 1.1, 1.3, 9


@dataclass
class Result:
    """One benchmark result, with its fields under their JSON keys."""

    at: int
    source: str
    fields: dict[str, Any] = field(default_factory=dict)

    def number(self, key: str) -> float | None:
        return None if self.fields.get(key) is None else number(self.fields[key], key, self.source)

    def count(self, key: str) -> int | None:
        return None if self.fields.get(key) is None else count(self.fields[key], key, self.source)

    def need(self, *keys: str) -> None:
        if missing := [key for key in keys if self.fields.get(key) is None]:
            raise SimlabError(f"{self.source}: the result lacks {missing[0]}. Is it cut short?")

    @property
    def server(self) -> str:
        """The engine that was measured. Either load generator can be aimed at the other engine's server."""
        backend = str(self.fields.get("backend")).lower()
        has_sglang_keys = self.fields.get("accept_length") or (self.fields.get("server_info") and "vllm" not in backend)
        return "sglang" if "sglang" in backend or has_sglang_keys else "vllm"

    @property
    def concurrency(self) -> int | None:
        return self.count("max_concurrency") or round(self.number("concurrency") or 0) or None

    @property
    def conditions(self) -> tuple[tuple[str, str | float], ...]:
        """What the result says of its traffic. Requests that are sent one at a time have no rate to speak of."""
        stated: dict[str, Any] = {"dataset": self.fields.get("dataset_name")}
        rate = self.fields.get("request_rate")
        if rate is not None and self.count("max_concurrency") != 1:
            stated[REQUEST_RATE] = (
                UNLIMITED if str(rate).lower().startswith("inf") else f"{self.number('request_rate'):g}"
            )
        if requests := self.number("completed"):
            for name, key in ((PROMPT_TOKENS, "total_input_tokens"), (OUTPUT_TOKENS, "total_output_tokens")):
                stated[name] = (self.number(key) or 0) / requests
        return tuple((name, value if type(value) is float else str(value)) for name, value in stated.items() if value)

    @property
    def token_ms(self) -> float:
        """The time of a token, which is TPOT. ITL is not used, since with speculation it is the time of a round."""
        keys = ("mean_e2e_latency_ms", "mean_ttft_ms", "total_output_tokens", "completed")
        if self.fields.get("mean_tpot_ms") is None:
            latency_ms, first_ms, tokens, requests = map(self.number, keys)
            if latency_ms and first_ms and tokens and requests and tokens > requests:
                return (latency_ms - first_ms) / (tokens / requests - 1)
        self.need("mean_tpot_ms")
        return self.number("mean_tpot_ms") or 0.0

    @property
    def chunk_tokens(self) -> float:
        """The tokens in a streamed chunk, or 0 without ITL. A chunk is one step, unless the server buffers steps."""
        return (self.number("mean_itl_ms") or 0) / self.token_ms if self.token_ms else 0

    @property
    def streaming(self) -> Streaming | None:
        keys = ("completed", "total_input_tokens", "total_output_tokens", "mean_ttft_ms")
        requests, prompts, outputs, first_ms = map(self.number, keys)
        if not (requests and prompts and outputs and first_ms):
            return None
        seconds, latency_ms = self.number("duration"), first_ms + (outputs / requests - 1) * self.token_ms
        in_flight = requests * latency_ms / 1000 / seconds if seconds else None  # This is Little's law.
        gaps_ms = self.number("mean_itl_ms"), self.number("median_itl_ms")
        return Streaming(prompts / requests, outputs / requests, first_ms, *gaps_ms, in_flight)

    def timed_run(self) -> Run:
        """Return a run with the result's time, load and model, and no counts."""
        model = self.fields.get("model_id")
        timed = (self.token_ms, self.concurrency, str(model) if model else None)
        served, throughput = self.streaming, self.number("output_throughput")
        if not throughput and (seconds := self.number("duration")):
            throughput = (self.number("total_output_tokens") or 0) / seconds
        return replace(
            Run(self.server, self.source, 0, 0, 0, (), *timed),
            streaming=served,
            conditions=self.conditions,
            throughput_tok_s=throughput or None,
            latency_ms=served and served.first_token_ms + (served.output_tokens - 1) * self.token_ms,
            output_tokens=served and served.output_tokens,
            assumed=("load",) if self.concurrency and not self.count("max_concurrency") else (),
        )

    def run_without_counts(self, k: int | None) -> Run:
        """Infer speculation from the stream, since older benchmarks print no counts for a speculating server."""
        run, chunk = self.timed_run(), self.chunk_tokens
        if chunk <= _PLAIN_CHUNK:
            return run
        seen = f"{self.source} logs no drafts, yet a streamed chunk held {chunk:.2f} tokens (ITL over TPOT)"
        if not _SPECULATIVE_CHUNK < chunk <= (k + 1 if k else _LARGEST_CHUNK):
            return run.with_caveat(f"{seen}. Check that its server had speculation off.")
        return run_from_length(run, chunk, k).with_caveat(
            f"{seen}, so it is read as a speculative run. If it was plain, with --stream-interval over 1, give its "
            f"time as --target-ms {self.token_ms:.4g}.",
            "speculation",
        )


def _text_results(path: PathLike) -> list[Result]:
    entries = labelled(path, [*map(re.escape, _KEYS), r"position \d{1,4}"], *_MARKS)
    for line in log_lines(path, "benchmark", "backend", "request rate") if entries else ():
        if "serving benchmark result" in line.text:
            entries.append((line.at, "", ""))
        elif match := re.search(r"(?<![\w-])backend ?[:|] ?((?:sglang|vllm)[\w-]*)[ |]*$", line.text):
            entries.append((line.at, "backend", match[1]))
        elif match := _RATE.search(line.text):
            entries.append((line.at, "request_rate", match[1]))
    results: list[Result] = []
    for at, label, value in sorted(entries):
        where, key = f"{path}, line {at}", _KEYS.get(label, label)
        above = results[-1].fields if results else {}
        if key == "request_rate" and key in above and "mean_tpot_ms" not in above:
            del above[key]
        # vLLM prints the rate before the run, and so above the result's heading.
        if not results or not label or key in above or (key == "request_rate" and "mean_tpot_ms" in above):
            is_preamble = not label and "request_rate" in above and "mean_tpot_ms" not in above
            results.append(Result(at, where, {"request_rate": above["request_rate"]} if is_preamble else {}))
        fields = results[-1].fields
        if label.startswith("position"):
            if label == f"position {len(fields.setdefault(RATES, []))}":  # A later list is of something else.
                fields[RATES].append(number(value, label, where) / 100)
        else:
            fields[key] = value
    # A line of prose can look like one count, but not like a time or several.
    return [
        result
        for result in results
        if "mean_tpot_ms" in result.fields or (len(result.fields) > 1 and result.fields.keys() & _RESULT_KEYS)
    ]


def read_results(path: PathLike, server: str) -> list[Result]:
    """Return the results in the file that were measured on the engine named `server`."""
    objects = json_objects(path, *_RESULT_KEYS)
    results = [Result(0, where, fields) for where, fields in objects if any(key in fields for key in _RESULT_KEYS)]
    results = results or _text_results(path)
    for result, source in zip(results, sources(path, [result.source for result in results])):
        result.source = source
    return [result for result in results if result.server == server]
