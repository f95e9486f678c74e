"""What a server's /metrics pages say of its traffic: the rate, the requests' lengths, and the size of its cache."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike, guarded, several
from simlab.core.limits import MAX_PROMPT_TOKENS, MAX_REQUEST_TOKENS
from simlab.engines.counters import Scrape, by_start, scrapes, scrapes_in

Pages = PathLike | Iterable[PathLike]

_QUANTILES = 256  # A histogram is turned into this many lengths, which are equally likely.
_LITTLE_WITHIN = 4  # The mean requests in flight must lie within this factor of the numbers that the pages show.


class _Names(NamedTuple):
    """One engine's series. The first three are histograms."""

    prompts: str
    outputs: str
    latency: str
    in_flight: tuple[str, str]


_ENGINES = {
    "vllm": _Names(
        "request_prompt_tokens",
        "request_generation_tokens",
        "e2e_request_latency_seconds",
        ("num_requests_running", "num_requests_waiting"),
    ),
    "sglang": _Names(
        "prompt_tokens_histogram",
        "generation_tokens_histogram",
        "e2e_request_latency_seconds",
        ("num_running_reqs", "num_queue_reqs"),
    ),
}


class RequestLengths(NamedTuple):
    """Equally likely lengths of prompts, and of outputs."""

    prompts: tuple[int, ...]
    outputs: tuple[int, ...]


class Observed(NamedTuple):
    requests: int
    lengths: RequestLengths
    rate: float | None  # This is in requests a second, or None if the pages do not show how much time passed.
    in_flight: int
    cache_tokens: int | None
    speculates: bool  # If true, the drafter has had its share of the cache already.


def _lengths(window: dict[tuple[str, str], float], name: str, most: int, source: str) -> tuple[int, ...]:
    """Return lengths that have the histogram's shape and its mean. Within a bucket, their logarithms are even."""
    below: dict[float, float] = {}
    for (series, labels), value in window.items():
        if series == f"{name}_bucket" and (edge := re.search(r'\ble="(\d+\.?\d*(?:e\+?\d\d?)?|\+inf)"', labels, re.I)):
            below[float(edge[1])] = below.get(float(edge[1]), 0) + value
    count, total = (sum(value for (one, _), value in window.items() if one == name + end) for end in ("_count", "_sum"))
    if not (below and count > 0 and total > 0):
        raise SimlabError(f"{source} counts no finished request in its histogram {name}. Save it after some traffic.")
    edges, counts = np.array(sorted(below.items())).T
    if len(edges) > 1 and np.isinf(edges[-1]):  # The last bucket reaches twice as far as it must to give the mean.
        in_each = np.diff(counts, prepend=0)
        edges[-1] = 2 * max(edges[-2], (total - in_each[:-1] @ edges[:-1]) / max(in_each[-1], 1))
    edges = np.clip(edges, 1, most)
    shares, places = np.append(0, np.maximum.accumulate(counts) / count), (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    bucket = np.clip(np.searchsorted(shares, places) - 1, 0, len(edges) - 1)
    low, high = np.append(1, edges)[bucket], edges[bucket]
    within = np.clip((places - shares[bucket]) / np.maximum(np.diff(shares)[bucket], 1e-12), 1e-9, 1 - 1e-9)
    # The lengths lean towards one end of their buckets, as far as it takes to give the mean.
    candidates = low * (high / low) ** (within ** np.geomspace(1e3, 1e-3, 401)[:, None])
    lengths = candidates[np.abs(candidates.mean(1) - total / count).argmin()]
    return tuple(np.rint(lengths).astype(int).tolist())


def _cache_tokens(page: Scrape) -> int | None:
    for (name, labels), value in page.samples.items():
        if name == "max_total_num_tokens":
            return int(value)
        if name == "cache_config_info":
            sizes = {key: int(text) for key, text in re.findall(r'\b(\w+)="(\d{1,12})"', labels)}
            return (
                sizes.get("kv_cache_size_tokens") or sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0) or None
            )
    return None


def _observed(pages: list[Scrape], names: _Names, seconds: float | None) -> Observed:
    first, last = pages[0], pages[-1]
    before = first.samples if first is not last else {}
    window = {
        series: value - before.get(series, 0) for series, value in last.samples.items() if series in last.counters
    }
    if len(last.models) > 1:
        raise SimlabError(f"{last.source} holds the counters of several models. Keep one's.")
    lengths = RequestLengths(
        _lengths(window, names.prompts, MAX_PROMPT_TOKENS, last.source),
        _lengths(window, names.outputs, MAX_REQUEST_TOKENS, last.source),
    )
    requests, busy_s = (
        sum(value for (name, _), value in window.items() if name == wanted)
        for wanted in (f"{names.outputs}_count", f"{names.latency}_sum")
    )
    in_flight = [page.total(*names.in_flight) for page in (first, last)]
    if seconds and first is not last:
        # Copying a file changes its time. By Little's law, a wrong span gives the wrong number of requests in flight.
        least, most = (min(in_flight) - 1) / _LITTLE_WITHIN, (max(in_flight) + 1) * _LITTLE_WITHIN
        seconds = seconds if seconds >= 1 and least <= busy_s / seconds <= most else None
    speculates = any(value and name.startswith("spec_") for (name, _), value in last.samples.items())
    rate = requests / seconds if seconds and seconds > 0 else None
    return Observed(int(requests), lengths, rate, round(np.mean(in_flight)), _cache_tokens(last), speculates)


def _pages_of(paths: list[PathLike]) -> tuple[list[Scrape], _Names]:
    for engine, names in _ENGINES.items():
        if pages := [page for path in paths for page in scrapes(path, engine)]:
            start, *others = by_start(pages)
            if others:
                raise SimlabError(f"{others[0][0].source} is not of the same start of a server as {start[0].source}.")
            return start, names
    raise SimlabError(f"{paths[0]} is no /metrics page of vLLM or SGLang. Save one with `curl SERVER/metrics`.")


@guarded()
def observe(pages: Pages) -> Observed:
    """Return the traffic that a server has had since its start, or between two saved pages.

    `pages` is the server's address, or one or two files. The time between two files is that between their writing.
    """
    from simlab.engines.remote.client import Client, is_url  # Only this needs urllib3, which is slow to import.

    given = several(pages)
    if not is_url(given[0]):
        start, names = _pages_of(given)
        first_s, last_s = (Path(page.path).stat().st_mtime for page in (start[0], start[-1]))
        return _observed(start, names, last_s - first_s)
    if len(given) > 1:
        raise SimlabError("--traffic takes one server's address, or else saved pages.")
    client = Client(str(given[0]).removesuffix("/metrics"))
    url, text = f"{client.url}/metrics", client.text("/metrics")
    readings = ((page, names) for engine, names in _ENGINES.items() for page in scrapes_in(text, url, engine))
    if not (reading := next(readings, None)):
        raise SimlabError(f"{url} is not that of vLLM or SGLang.")
    page, names = reading
    starts_s = [float(text) for text in page.started.values() if re.fullmatch(r"\d{1,20}\.?\d*(e\+?\d\d?)?", text)]
    return _observed([page], names, time.time() - min(starts_s) if starts_s else None)
