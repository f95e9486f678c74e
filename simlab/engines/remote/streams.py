"""Times streamed completions on a running server, and makes sure that nobody else is using it meanwhile.

llama-server's times are from its own clock. The others' are the times at which chunks arrive. SGLang's fields were read
in its source (1.0.1), and not run.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_REQUEST_TOKENS
from simlab.core.notes import notify
from simlab.engines.counters import scrapes_in
from simlab.engines.remote.client import Rejected
from simlab.engines.remote.server import (
    LlamaCppServer,
    OwnDrafter,
    RemoteServer,
    Reply,
    ServerPrompt,
    SglangServer,
    found,
)

_SETTLING_TURNS, _SETTLING_S = 10, 0.1  # A server may count a finished request as running for a moment.
_PROBE_TOKENS = 2  # A health check's prompt has no more tokens, and it does not count as another user's.
_MOST_EOS, _BAN = 4, -100  # A model has no more kinds of EOS, and this bias bans a token.
_BURST_SHARE = 0.2  # mlx-lm sends a round's tokens one by one, with gaps below this share of a round.
_VLLM_COUNTERS = (
    "num_requests_running", "num_requests_waiting", "prompt_tokens", "spec_decode_num_drafts",
    "spec_decode_num_draft_tokens",
)  # fmt: skip
_SGLANG_COUNTERS = ("num_running_reqs", "num_waiting_reqs", "total_received_tokens")


class TimedStep(NamedTuple):
    """What a request gained in one step of the server, or in several where the server sent them as one chunk."""

    ms: float
    tokens: float
    drafted: int | None  # Only llama-server says this for each step.
    arrived_ms: float


class Timed(NamedTuple):
    """One request. Its first token comes with the prefill, and the rest is decoding."""

    first_ms: float
    arrived_ms: float  # The first token came at this time.
    decode_ms: float
    decoded: float
    steps: list[TimedStep]
    ids: list[int]  # A stream may lack some of these, or all.
    last: dict[str, Any]  # This is the last chunk, which has the server's totals.


class _Mark(NamedTuple):
    """A request's running totals at one chunk."""

    arrived_ms: float
    clock_ms: float
    tokens: float
    drafted: int | None = None
    accepted: int = 0


class Counters(NamedTuple):
    """What a server shows of its work. A field is None where it does not show that."""

    running: float | None = None
    prompt_tokens: float | None = None
    drafts: float | None = None
    drafted: float | None = None
    speculates: bool | None = None


def _now_ms() -> float:
    return 1000 * time.perf_counter()


def _mark(server: RemoteServer, chunk: Reply, arrived_ms: float, before: float) -> _Mark:
    if isinstance(server, LlamaCppServer):
        tokens, drafted, accepted, clock_ms = server.timing(chunk)
        return _Mark(arrived_ms, clock_ms, tokens, drafted, accepted)
    if server.engine == "sglang":
        return _Mark(arrived_ms, arrived_ms, server.count(chunk.fields, "meta_info", "completion_tokens"))
    if server.engine == "mlx":
        has_token = bool(found(chunk.fields, "choices", 0) and chunk.finish != "length")
        return _Mark(arrived_ms, arrived_ms, before + has_token)
    return _Mark(arrived_ms, arrived_ms, before + len(chunk.tokens))


def _without_bursts(marks: list[_Mark]) -> list[_Mark]:
    """Keep the last mark of each round. A typical round is the gap in which the median millisecond lies."""
    gaps = np.diff([mark.clock_ms for mark in marks])
    if not len(gaps):
        return marks
    ordered = np.sort(gaps)
    round_ms = ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)]
    return [mark for mark, gap in zip(marks, [*gaps, np.inf]) if gap >= _BURST_SHARE * round_ms]


def _timed(server: RemoteServer, sent_ms: float, chunks: list[tuple[float, Reply]], bursts: bool) -> Timed:
    marks, last = list[_Mark](), chunks[-1][1].fields
    for arrived_ms, chunk in chunks:
        before = marks[-1].tokens if marks else 0
        if (mark := _mark(server, chunk, arrived_ms, before)).tokens > before:
            marks[len(marks) - (bool(marks) and marks[-1].clock_ms == mark.clock_ms) :] = [mark]
    if not marks or (server.engine == "mlx" and not server.count(last, "usage", "completion_tokens")):
        raise SimlabError(f"{server.url} streamed a completion with no tokens.")
    if server.engine == "mlx":  # A token with no text has no chunk, so the chunks share the true count.
        scale = server.count(last, "usage", "completion_tokens") / marks[-1].tokens
        marks = [mark._replace(tokens=scale * mark.tokens) for mark in (_without_bursts(marks) if bursts else marks)]
    steps = []
    for one, after in itertools.pairwise(marks):
        tokens, drafted = (
            after.tokens - one.tokens,
            None if after.drafted is None else after.drafted - (one.drafted or 0),
        )
        if after.clock_ms < one.clock_ms or not 0 <= (drafted or 0) <= MAX_REQUEST_TOKENS:
            raise server.lacks("timings")
        # llama-server has no chunk for a token that ends within a character, which may merge two rounds.
        if drafted is None or tokens == after.accepted - one.accepted + 1:
            steps.append(TimedStep(after.clock_ms - one.clock_ms, tokens, drafted, after.arrived_ms))
    first, final, ids = marks[0], marks[-1], [token for _, chunk in chunks for token in chunk.tokens]
    first_ms = server.figure(last, "timings", "prompt_ms", default=0) or first.arrived_ms - sent_ms
    return Timed(
        first_ms, first.arrived_ms, final.clock_ms - first.clock_ms, final.tokens - first.tokens, steps, ids, last
    )


def timed_together(
    server: RemoteServer, prompts: Sequence[ServerPrompt], tokens: int, cached: bool = True, **fields: Any
) -> list[Timed]:
    """Complete the prompts at once, and return their times.

    They go in one request where the engine allows that, as a thread for each could not keep up with a fast server.
    Chunks are only stamped as they come, and read afterwards.
    """
    if len(prompts) > 1 and not server.takes_ids:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: timed_together(server, [prompt], tokens, cached, **fields)[0], prompts))
    fields |= {"stream_options": {"include_usage": True}} if server.engine == "mlx" else {}
    prompt: Any = prompts[0] if len(prompts) == 1 else prompts
    sent_ms, streams = _now_ms(), defaultdict(list)
    for arrived_ms, chunk in [(_now_ms(), chunk) for chunk in server.stream(prompt, tokens, cached, **fields)]:
        index = server.count(chunk.fields, "choices", 0, "index", default=0)
        streams[index or server.count(chunk.fields, "index", default=0)].append((arrived_ms, chunk))
    if len(streams) != len(prompts):
        raise SimlabError(f"{server.url} answered {len(streams)} of {len(prompts)} prompts that were sent together.")
    bursts = server.engine == "mlx" and fields.get("num_draft_tokens") != 0
    return [_timed(server, sent_ms, chunks, bursts) for chunks in streams.values()]


def counters_of(server: RemoteServer) -> Counters:
    """Return what the server is doing, and what it has done. A server or a proxy may withhold the page."""
    with contextlib.suppress(Rejected):
        if server.engine == "vllm":
            for page in scrapes_in(server.client.text("/metrics"), f"{server.url}/metrics", "vllm")[-1:]:
                totals = {name: page.total(name) for name in _VLLM_COUNTERS if page.has(name)}
                running, waiting, prompt_tokens, drafts, drafted = map(totals.get, _VLLM_COUNTERS)
                if running is not None:
                    return Counters(running + (waiting or 0), prompt_tokens, drafts, drafted, drafts is not None)
        if server.engine == "sglang":
            loads = server.field(server.client.get("/v1/loads"), list, "loads")
            sums = [sum(server.count(load, key, default=0) for load in loads) for key in _SGLANG_COUNTERS]
            return Counters(sums[0] + sums[1], sums[2])
        if server.engine == "llamacpp":
            slots = server.field([server.client.get("/slots")], list, 0)
            running = sum(bool(found(slot, "is_processing")) for slot in slots)
            return Counters(running, speculates=any(found(slot, "speculative") for slot in slots))
    return Counters()


def drafter_of(server: RemoteServer) -> OwnDrafter:
    if isinstance(server, SglangServer):
        return server.own_drafter("its rounds cannot show what a drafted token costs")
    return OwnDrafter(counters_of(server).speculates)


class QuietServer:
    """A server on which every timing is followed by a check that nobody else has used it."""

    def __init__(self, server: RemoteServer) -> None:
        if server.engine == RemoteServer.engine:
            raise SimlabError(
                f"{server.url} is not vLLM, SGLang, llama-server or mlx-lm, so simlab cannot time its steps. Give the "
                "engine's own address, or give `simlab profile --from-bench` a benchmark of it."
            )
        self.server, self.counters, self._banned = server, Counters(), list[int]()
        self.check(0)
        if self.counters.running is None:
            text = f"{server.url} does not show whether others are using it. The times hold only if nobody is."
            notify("use-unknown", text, server.url)

    def check(self, own_tokens: int) -> None:
        """Refuse a server that is busy, or that has read more than these prompt tokens since the last check."""
        for _ in range(_SETTLING_TURNS):
            if not (now := counters_of(self.server)).running:
                break
            time.sleep(_SETTLING_S)
        before, self.counters = self.counters.prompt_tokens, now
        if now.running or (before is not None and (now.prompt_tokens or 0) - before > own_tokens + _PROBE_TOKENS):
            raise SimlabError(
                f"Others are using {self.server.url}, so its times would be wrong, and timing it would slow them. "
                "Take it out of service first, or time another copy of it."
            )
        if before is not None:  # The server may count some of these tokens only later.
            self.counters = now._replace(prompt_tokens=max(now.prompt_tokens or 0, before + own_tokens))

    def timed(self, prompts: Sequence[ServerPrompt], tokens: int, cached: bool = True, **fields: Any) -> list[Timed]:
        """Return the times of exactly `tokens` tokens for each prompt.

        mlx-lm cannot be told to ignore an EOS. So where one ends a stream, its id is asked for, and then banned.
        """
        for _ in range(_MOST_EOS):
            fields |= {"logit_bias": dict.fromkeys(self._banned, _BAN)} if self._banned else {}
            timed = timed_together(self.server, prompts, tokens, cached, ignore_eos=True, **fields)
            lengths = (self.server.count(one.last, "usage", "completion_tokens", default=0) or tokens for one in timed)
            stopped = [prompt for prompt, length in zip(prompts, lengths) if length < tokens]
            if self.server.takes_ids or not stopped:
                break
            if (reply := self.server.complete(stopped[0], tokens, **fields)).finish == "stop":
                self._banned += reply.tokens[-1:]
        self.check(sum(map(len, prompts)))
        return timed
