"""The requests that time a running server. Each probe sends a few, and returns one time in milliseconds.

A probe returns None where the server cannot do what it asks, such as run that many requests at once. Every prompt is
one passage over and over, which keeps the model from stopping, and gives an n-gram drafter something to copy.
"""

import itertools
import math
import secrets
from collections import defaultdict
from typing import Any

import numpy as np

from simlab.core import bundled
from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_DRAFT_TOKENS
from simlab.core.prompts import read_prompts
from simlab.engines.remote.server import LlamaCppServer, OwnDrafter, RemoteServer, ServerPrompt, found
from simlab.engines.remote.streams import QuietServer, Timed, TimedStep, drafter_of

SHORT = 12  # After a prompt of so few tokens, reading the cache costs next to nothing.
STEPS = 8  # A probe times about this many steps.
_LEAST_STEPS = 2
_PERIOD = 32
_PREFILL_CHUNK = 2048  # A server reads at least about this many prompt tokens in a step.
_ADMITTED = 8  # It takes in at least about this many requests in a step.
_MLX_TURN_MS = 600  # mlx-lm decodes for half a second before it looks for further requests.
_USUAL_ROOM = 4096  # This stands for the context of a server that does not state one.


def passage() -> str:
    return " ".join(str(prompt.content) for prompt in read_prompts(bundled.prompts()) if prompt.group == "summary")


def _shared_steps(streams: list[Timed], most: int | None) -> list[TimedStep] | None:
    """Return each request's first `most` steps in which all were decoding, or None if one has too few such steps."""
    ends_ms = [stream.steps[-1].arrived_ms if stream.steps else -math.inf for stream in streams]
    start_ms, end_ms = max(stream.arrived_ms for stream in streams), min(ends_ms)
    shared = [[step for step in stream.steps if start_ms < step.arrived_ms <= end_ms] for stream in streams]
    if len(streams) > 1:  # The first of those may be the step that read the last prompt.
        shared = [steps[1:] for steps in shared]
    return [step for steps in shared for step in steps[:most]] if min(map(len, shared)) >= _LEAST_STEPS else None


class Probes:
    """The probes of one server. `widths` gathers the tokens that each probe's rounds verified for a request."""

    def __init__(self, server: RemoteServer) -> None:
        self.server, self._quiet = server, QuietServer(server)
        self.served, self.room = drafter_of(server), (server.context_tokens or _USUAL_ROOM) - 1
        self.widths: dict[tuple[int, int], list[float]] = defaultdict(list)
        self._too_many: dict[int, float] = defaultdict(lambda: math.inf)  # This is by the prompts' length.
        self._patience: dict[tuple[int, int], int] = {}
        self._turn, self._unit_tokens, self._lone_ms = 0, 1.0, math.inf
        self._plainly: dict[str, Any] = {"num_draft_tokens": 0} if server.engine == "mlx" else {}
        self._units: list[Any] = passage().split()[: 16 * _PERIOD]
        if server.takes_ids:
            self._units = [token for at in range(0, 512, 16) for token in self._tokenized(self._units[at : at + 16])]
        else:
            usage = self._quiet.timed([" ".join(self._units[:_PERIOD])], 1, **self._plainly)[0].last
            self._unit_tokens = max(server.count(usage, "usage", "prompt_tokens") / _PERIOD, 1)
        if not self._units:
            raise server.lacks("tokens")
        if isinstance(server, LlamaCppServer):
            methods = server.methods(self._quiet.timed([self._prompt(SHORT)], 1)[0].last)
            if len(methods) > 1:
                raise SimlabError(f"{server.url} runs {len(methods)} drafters. Start it with one --spec-type.")
            self.served = OwnDrafter(True, methods[0]) if methods else self.served

    def _tokenized(self, words: list[str]) -> list[int]:
        return self.server.tokenize(" " + " ".join(words), add_special_tokens=False)

    def _prompt(self, tokens: int, number: int = 0, cached: bool = True) -> ServerPrompt:
        """Return the prompt of this length and number. mlx-lm takes text, and only a new beginning avoids its cache."""
        length, period = round(tokens / self._unit_tokens), max(min(_PERIOD, tokens // 3), 1)
        start = number % max(len(self._units) - period, 1)
        units = list(itertools.islice(itertools.cycle(self._units[start : start + period]), length))
        return units if self.server.takes_ids else " ".join(units if cached else [secrets.token_hex(2), *units])

    def _decoding(self, requests: int, context: int, k: int, **fields: Any) -> tuple[list[TimedStep], int] | None:
        """Return the shared steps of a batch whose rounds draft up to `k` tokens, and the number of all its steps."""
        server, room = self.server, self.room - context - k
        if isinstance(server, LlamaCppServer):  # Its slots may share one context.
            room = self.room // requests - context - k if requests <= (server.slots or 1) else 0
        prompts = [self._prompt(context, number) for number in range(requests)]
        ramp = (requests > 1) * (2 + requests // _ADMITTED) + requests * context // _PREFILL_CHUNK
        if server.engine == "mlx" and requests > 1:
            ramp += math.ceil(_MLX_TURN_MS / self._lone_ms)
        # A request that ends before the last one begins may only have been too short.
        for patience in [self._patience[requests, context]] if (requests, context) in self._patience else (1, 4):
            tokens = min(patience * (max(STEPS // (k + 1), 2 * _LEAST_STEPS) + ramp) * (k + 1) + 1, room)
            if requests >= self._too_many[context] or tokens <= _LEAST_STEPS:
                return None
            streams = self._quiet.timed(prompts, tokens, **fields)
            if steps := _shared_steps(streams, None if k else 2 * STEPS):
                self._patience[requests, context] = patience
                return steps, sum(len(stream.steps) for stream in streams)
        if (requests, context) not in self._patience:
            self._too_many[context] = requests
        return None

    def step(self, requests: int, context: int) -> float | None:
        """Time a plain step of this many requests."""
        if not (decoding := self._decoding(requests, context, 0, **self._plainly)):
            return None
        steps = decoding[0]
        has_doubt = self.served.speculates is None and not self._plainly and requests == 1
        if any(step.drafted for step in steps) or (has_doubt and np.median([step.tokens for step in steps]) > 1):
            raise SimlabError(f"{self.server.url} seems to speculate. Give --drafter served, or a plain server.")
        step_ms = sum(step.ms for step in steps) / sum(step.tokens for step in steps)
        self._lone_ms = min(self._lone_ms, step_ms) if requests == 1 else self._lone_ms
        return step_ms

    def prefill(self, tokens: int) -> float:
        """Time the first token after a prompt of which nothing is cached."""
        return self._quiet.timed([self._prompt(tokens, cached=False)], 1, cached=False, **self._plainly)[0].first_ms

    def extension(self, tokens: int, context: int) -> float | None:
        """Time a pass over this many new tokens after a cached prompt. Only the last of them gets its logits."""
        prompt, starts = list[Any](self._prompt(context)), list(dict.fromkeys(self._units))
        for _ in range(2):  # Another probe may have taken the prompt's place in the cache.
            self._turn += 1
            new = [starts[-1 - self._turn % len(starts)], *self._prompt(tokens - 1)]
            timed = self._quiet.timed([prompt + new], 1)[0]
            if found(timed.last, "timings", "prompt_n") in (None, tokens):
                return timed.first_ms
        return None

    def round(self, requests: int, context: int) -> float | None:
        """Time a whole round of this many requests, at the server's own draft length."""
        before, k = self._quiet.counters, self.served.k
        if not (decoding := self._decoding(requests, context, k or STEPS)):
            return None
        (steps, all_steps), after = decoding, self._quiet.counters
        if steps[0].drafted is not None:
            drafted, are_merged = float(np.mean([step.drafted or 0 for step in steps])), False
        elif after.drafts is not None and after.drafted is not None:
            drafts, tokens = after.drafts - (before.drafts or 0), after.drafted - (before.drafted or 0)
            drafted, are_merged = tokens / max(drafts, all_steps), drafts > 1.5 * all_steps
            if longest := max(math.ceil(tokens / max(drafts, 1)), k or 0):
                self.served = self.served._replace(k=self.server.draft_length(longest))
        elif k:
            drafted, are_merged = k, max(step.tokens for step in steps) > k + 1
        else:
            raise SimlabError(f"{self.server.url} does not show its draft length. Let simlab reach its /metrics.")
        if are_merged and requests > 1:  # The server's front end could not keep up with such a batch.
            return None
        if are_merged:
            raise SimlabError(f"{self.server.url} sends several rounds in one chunk. Give it a stream interval of 1.")
        self.widths[requests, 0].append(1 + np.clip(drafted, 0, MAX_DRAFT_TOKENS).item())
        return float(np.mean([step.ms for step in steps]))

    def narrow_round(self, width: int, context: int) -> float | None:
        """Time one request's round over `width` tokens, on an engine that lets a request shorten the draft.

        mlx-lm takes the length with each request. llama-server does not, but it never drafts past a request's end.
        """
        if self.server.engine == "mlx":
            steps = self._quiet.timed([self._prompt(context)], 4 * width + 2, num_draft_tokens=width - 1)[0].steps
            tokens_left = np.cumsum([step.tokens for step in reversed(steps)])[::-1]
            steps = [step for step, left in zip(steps, tokens_left) if left >= width]  # The end shortens the others.
        else:
            steps = self._quiet.timed([self._prompt(context)], width + 1)[0].steps[:1]
            steps = [step for step in steps if step.drafted == width - 1]
        self.widths[1, width].append(width)
        return float(np.mean([step.ms for step in steps])) if steps else None
