"""Measure a profile of llama-server itself, from the times that it reports for whole rounds.

The server takes no draft length with a request, but it never drafts past the end of one. So a request for w + 1 tokens,
on a prompt that is in its cache, has a round that verifies w tokens. The prompt is one passage over and over, which
gives an n-gram drafter something to copy at no cost, and has nearly every draft accepted.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from simlab.core.errors import SimlabError, public
from simlab.core.files import PathLike, guarded
from simlab.core.limits import MAX_DRAFT_TOKENS, MAX_REQUEST_TOKENS, check_range
from simlab.core.progress import progress_bar, while_time_allows
from simlab.drafters.methods import DRAFT_MODEL
from simlab.engines import shell
from simlab.engines.llamacpp.build import ServerFlags
from simlab.engines.llamacpp.models import GgufServer, Models
from simlab.engines.profiling.probes import passage
from simlab.engines.remote.streams import timed_together
from simlab.hardware.profile import Profile, interpolate, make_profile

USUAL_WIDTHS = (*range(2, 18), 25, 33, 49, 65)
_MODEL_WIDTHS = (2, 3, 4, 5, 7, 9, 13)  # Rounds with the draft model are timed at these widths.
_PLAIN_STEPS = 6  # Each pass over the widths has this many plain steps.
_PASSES = 2  # Each start of a server makes this many passes over the widths.
_MATCH = 8  # The n-gram drafter matches this many tokens.
ROOM_TOKENS = 3 * (max(USUAL_WIDTHS) + 2 * _MATCH)  # This context holds the shortest prompt and the widest pass.
Samples = dict[int, list[float]]  # These are milliseconds, by the number of tokens in a pass.
_Key = TypeVar("_Key")


@dataclass
class _Repeat:
    """The samples from one start of each server."""

    verify: Samples = field(default_factory=dict)  # These are rounds whose drafts cost nothing.
    modelled: Samples = field(default_factory=dict)  # These are rounds with the draft model.
    catchup: Samples = field(default_factory=dict)  # The draft model runs alone, and reads a batch.
    draft: Samples = field(default_factory=dict)  # The draft model runs alone, and drafts a token.
    prefill_token_ms: float = 0.0
    draft_prefill_token_ms: float = 0.0


def _prompt(server: GgufServer, period: int, context: int) -> list[int]:
    first, *rest = server.tokenize(passage() * (period // 256 + 1))
    length = max(context, 2 * period + 2 * _MATCH)
    return [first, *(rest[:period] * (length // period + 1))][:length]


def _reading(server: GgufServer, prompt: list[int]) -> tuple[int, float]:
    """Return how many of the prompt's tokens were not in the cache, and the milliseconds that they took."""
    reply = server.complete(prompt, 1).fields
    return server.count(reply, "timings", "prompt_n"), server.figure(reply, "timings", "prompt_ms")


def _prefill(server: GgufServer, prompt: list[int]) -> float:
    """Warm the server, leave the prompt in its cache, and return the prefill's milliseconds per token."""
    server.complete(prompt[-_MATCH:], 2, cached=False)
    tokens, ms = _reading(server, prompt)
    return ms / max(tokens, 1)


def _rounds(server: GgufServer, prompt: list[int], widths: Iterable[int]) -> Samples:
    samples = defaultdict(list)
    for width in widths:
        for step in timed_together(server, [prompt], width + 1, ignore_eos=True)[0].steps:
            samples[(step.drafted or 0) + 1].append(step.ms)
    return samples


def _batches(server: GgufServer, prompt: list[int], widths: Iterable[int]) -> Samples:
    """Time passes over new tokens after the cached prompt. Each batch begins with another token than the last did."""
    samples, starts = defaultdict(list), list(dict.fromkeys(prompt))
    for turn, width in enumerate(widths):
        tokens, ms = _reading(server, [*prompt, starts[turn % len(starts)], *prompt[1:width]])
        samples[tokens].append(ms)
    return samples


def _repeat(models: Models, widths: Sequence[int], context: int, turn: int, deadline_s: float) -> tuple[_Repeat, int]:
    """Start each server once. Return the samples, and the length of the prompt that they followed."""
    repeat, shuffler, longest = _Repeat(), random.Random(turn), max(*widths, *_MODEL_WIDTHS, _MATCH + 1) - 1
    copying = f"--spec-type ngram-simple --spec-ngram-simple-size-n {_MATCH} --spec-ngram-simple-size-m {longest}"

    def shuffled(some: Sequence[int], plain_steps: int = 0) -> list[int]:
        pool = [*some, *[1] * plain_steps]
        return [width for _ in range(_PASSES) for width in shuffler.sample(pool, len(pool))]

    with models.serve(copying, deadline_s) as server:
        prompt = _prompt(server, longest + _MATCH, context)
        repeat.prefill_token_ms = _prefill(server, prompt)
        repeat.verify = _rounds(server, prompt, shuffled(widths, _PLAIN_STEPS))
        if not repeat.verify.keys() - {1} or 1 not in repeat.verify:
            raise SimlabError(
                f"llama-server drafts nothing for {models.target.name}, even on a text that repeats itself. It may be "
                f"unable to speculate with this model.{server.client.complaints()}"
            )
    if models.has_draft_model:
        with models.serve(models.settings_at(max(_MODEL_WIDTHS) - 1), deadline_s) as server:
            _prefill(server, prompt)
            repeat.modelled = _rounds(server, prompt, shuffled(_MODEL_WIDTHS))
        with models.serve_drafter(deadline_s) as server:
            repeat.draft_prefill_token_ms = _prefill(server, prompt)
            repeat.catchup = _batches(server, prompt, shuffled(widths, 2))
            repeat.draft = _rounds(server, prompt, [4 * _PLAIN_STEPS])
    return repeat, len(prompt)


def _medians(parts: Iterable[dict[_Key, list[float]]]) -> dict[_Key, float]:
    pooled: dict[Any, list[float]] = defaultdict(list)
    for samples in parts:
        for width, times in samples.items():
            pooled[width] += times
    return {width: float(np.median(pooled[width])) for width in sorted(pooled)}


def pooled_curve(parts: list[dict[_Key, list[float]]]) -> tuple[dict[_Key, float], np.ndarray, float]:
    """Return the curve, each repeat's slowness as a factor on it, and the spread that remains within a repeat.

    Each repeat is scaled to the others before they are pooled, so that a slow spell does not distort the curve.
    """
    rough = _medians(parts)
    levels = np.array([np.median([ms / rough[w] for w, times in part.items() for ms in times]) for part in parts])
    levels /= np.median(levels)
    scaled = [{w: [ms / level for ms in times] for w, times in part.items()} for part, level in zip(parts, levels)]
    curve = _medians(scaled)
    low, high = np.percentile([ms / curve[w] for part in scaled for w, times in part.items() for ms in times], [25, 75])
    return curve, levels, float(high - low)


def _shrunk_mean(values: np.ndarray) -> float:
    """Return the mean of the repeats, shrunk towards zero as far as their scatter could explain it."""
    mean = float(values.mean())
    variance = float(values.var(ddof=1)) / len(values) if len(values) > 1 else 0.0
    return mean * max(1 - variance / mean**2, 0) if mean else 0.0


def _drafter_fields(repeats: list[_Repeat], verify: dict[int, float]) -> dict[str, object]:
    """Return the draft model's times when it runs alone, plus what its rounds took beyond the sum of their parts."""
    catchup, draft_ms = pooled_curve([repeat.catchup for repeat in repeats])[0], _medians(r.draft for r in repeats)[1]
    lines = []
    for repeat in repeats:
        widths, times = np.array([item for item in _medians([repeat.modelled]).items() if item[0] > 1]).reshape(-1, 2).T
        if len(widths) < 2:
            raise SimlabError("llama-server drafts nothing with this draft model. Use one with the target's tokenizer.")
        parts = interpolate(verify, widths) + interpolate(catchup, widths) + (widths - 1) * draft_ms
        lines.append(np.polyfit(widths - 1, times - parts, 1, w=1 / parts))
    token_ms, fixed_ms = map(_shrunk_mean, np.array(lines).T)
    # One repeat has no scatter to show its noise. Rounds that seem to take less than their parts are put down to it.
    if len(repeats) == 1 and (fixed_ms + (widths - 1) * token_ms).min() < 0:
        token_ms = fixed_ms = 0.0
    return {
        "draft_ms": max(draft_ms + token_ms, draft_ms / 2),
        "catchup_ms": {width: max(ms + fixed_ms, 0.0) for width, ms in catchup.items()},
        "draft_prefill_token_ms": float(np.median([repeat.draft_prefill_token_ms for repeat in repeats])),
        "notes": f"catchup_ms includes {fixed_ms:.2f} ms that a round with the draft model took beyond its passes.",
    }


def measure_server(
    models: Models,
    widths: Sequence[int] = USUAL_WIDTHS,
    context: int = 0,
    repeats: int = 3,
    show: bool = False,
    enough_s: float = math.inf,
    deadline_s: float = math.inf,
) -> Profile:
    """Measure a profile. A repeat after the first begins only if it should end by `enough_s`, by `time.monotonic`."""
    done, tokens = [], 0
    with progress_bar("Profile", repeats, show) as advance:
        for turn in while_time_allows(repeats, enough_s):
            repeat, tokens = _repeat(models, widths, context, turn, deadline_s)
            done.append(repeat)
            advance(1)
    verify, levels, within = pooled_curve([repeat.verify for repeat in done])
    spread = {"target": within} | ({"repeats": float(np.ptp(levels))} if len(done) > 1 else {})
    flags = shell.join(models.flags)
    fields = {
        "source": f"Whole rounds in llama-server {models.build.version}, over {len(done)} repeats, with {flags}",
        "basis": "measured",
        "engine": "llamacpp",
        "target": models.target.name,
        "target_ms": verify[1],
        "verify_ms": {width: ms for width, ms in verify.items() if width > 1},
        "context_tokens": float(tokens),
        "prefill_token_ms": float(np.median([repeat.prefill_token_ms for repeat in done])),
        "spread": spread,
    }
    if models.has_draft_model and models.drafter:
        fields |= {"drafter": models.drafter.name, "method": DRAFT_MODEL.name} | _drafter_fields(done, verify)
        spread["drafter"] = pooled_curve([repeat.draft for repeat in done])[2]
    return make_profile(fields, "The server's profile")


@public
@guarded()
def profile_gguf(
    target: PathLike,
    drafter: PathLike | None = None,
    *,
    llamacpp: PathLike | None = None,
    server_flags: ServerFlags = (),
    widths: Sequence[int] = (),
    context: int | None = None,
    repeats: int = 3,
    progress: bool = False,
) -> Profile:
    """Measure what rounds cost in llama-server, for a target and a draft model as GGUF files.

    `widths` are the tokens in a verify pass, and `context` the tokens before it, where that is above about 160.
    """
    check_range("--repeats", repeats, 1, 1000)
    check_range("--context", context or 1, 1, MAX_REQUEST_TOKENS)
    for width in widths:
        check_range("--widths", width, 1, MAX_DRAFT_TOKENS + 1)
    models = Models(target, drafter, llamacpp, server_flags)
    if models.has_head:
        raise SimlabError(f"'{drafter}' is a head, which llama-server cannot run alone. `simlab tune` times it whole.")
    models.check_pair()
    widths = sorted({2, *widths} - {1}) if widths else USUAL_WIDTHS
    return measure_server(models, widths, context or 0, repeats, progress)
