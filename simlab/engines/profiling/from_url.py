"""Measure a profile of a running server, with no restart.

A plain server verifies no draft, so its verify curve is estimated, in one of two ways. A step of B * w requests with
short prompts takes the same tokens through the same weights as verifying w tokens for each of B requests does.
llama-server has too few slots for that, so there the pass reads w new tokens after a cached prompt.
"""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simlab.core.errors import SimlabError, public
from simlab.core.limits import MAX_DRAFT_TOKENS, MAX_PROMPT_TOKENS, check_range
from simlab.core.notes import notify
from simlab.core.progress import progress_bar, while_time_allows
from simlab.drafters.methods import METHODS
from simlab.engines.profiling.from_rounds import Rounds, guessed_target, with_draft_model, with_rounds
from simlab.engines.profiling.from_server import USUAL_WIDTHS, pooled_curve
from simlab.engines.profiling.probes import SHORT, STEPS, Probes
from simlab.engines.remote.client import SERVED, is_url
from simlab.engines.remote.server import RemoteServer, connect, found
from simlab.hardware.profile import Profile, ProfileLike, interpolate, load_profile, make_profile, same_model

MOST_STREAMS = 256  # No more requests than this are in flight, and a profile needs no larger batch.
_WIDTHS, _BATCH_WIDTHS, _BATCH_SIZES = (*range(2, 10), 12, 17), (2, 3, 5, 9), (4, 16)
_CONTEXT, _LONG_CONTEXT, _REPEATS = 128, 1024, 5
_PREFILL_TOKENS = 256  # A shorter prompt may take no longer to read than a plain step does.
_CONTEXT_BATCH = 16  # A long context is timed in a batch of up to this size, as one request's cache may add too little.
CURVE_SPREAD = 0.5  # An estimated curve's rise has been off by up to this share, as docs/servers.md shows.
_LEAST_SPREAD = 0.1  # Speedups have missed by a few percent even where the repeats agreed closely.
_STEEP_STEPS = 0.25  # A smaller rise than this is lost in the noise of a wait for the first token.
Key = tuple[str, int, int]  # These are the name of a probe and its arguments.


class TimingPlan(NamedTuple):
    """What to time. `extends` chooses the way to the verify curve, which by default is the engine's."""

    context: int
    long_context: int = 0
    widths: Sequence[int] = ()
    batch_sizes: Sequence[int] = ()
    repeats: int = _REPEATS
    extends: bool | None = None


class _ServerTimes:
    """One server's probes under a plan, and afterwards their times."""

    def __init__(self, server: RemoteServer, plan: TimingPlan) -> None:
        self.server, self.probes, self.context = server, Probes(server), plan.context
        self.extends = server.engine == "llamacpp" if plan.extends is None else plan.extends
        spare = self.probes.room - 2 * STEPS
        if plan.context > spare:
            raise SimlabError(f"{server.url} has room for a prompt of {spare} tokens. Give a lower --context.")
        widths = plan.widths or (USUAL_WIDTHS if self.extends else _WIDTHS)
        self.widths = sorted({1, *(width for width in widths if not self.extends or width < spare - plan.context)})
        self.sizes = sorted({1, *plan.batch_sizes})
        longest = min(plan.long_context, spare)
        self.longest = longest if longest >= 2 * plan.context else plan.context
        is_local = server.engine in ("llamacpp", "mlx")
        self._context_batch = 1 if is_local else max(size for size in self.sizes if size <= _CONTEXT_BATCH)
        self.prefill_tokens = max(self.longest, min(_PREFILL_TOKENS, spare))
        self.keys: list[Key] = [("prefill", SHORT, 0), ("prefill", self.prefill_tokens, 0)]
        self.ms: dict[Key, float] = {}
        self.samples: list[dict[Any, list[float]]] = []

    def _widths_at(self, size: int) -> list[int]:
        some = self.widths if size == 1 else [1, *(width for width in _BATCH_WIDTHS if width < 2 * self.widths[-1])]
        return [width for width in some if size * width <= MOST_STREAMS]

    def plan_steps(self, with_curve: bool) -> None:
        self.keys += [("step", size, self.context) for size in self.sizes]
        if self.longest > self.context:
            self.keys += [("step", size, self.longest) for size in {1, self._context_batch}]
        if with_curve and self.extends:
            self.keys += [("extension", width, self.context) for width in self.widths]
        elif with_curve:
            streams = {size * width for size in self.sizes for width in self._widths_at(size)}
            self.keys += [("step", count, SHORT) for count in sorted(streams)]
            if self.server.takes_ids and self.context + self.widths[-1] < self.probes.room:
                self.keys += [("extension", width, self.context) for width in {1, self.widths[-1]}]

    def plan_rounds(self) -> None:
        engine = self.server.engine
        if engine in ("llamacpp", "mlx"):
            self.keys += [("narrow_round", width, self.context) for width in self.widths if width <= max(_WIDTHS)]
        sizes = {"mlx": [], "llamacpp": self.sizes[1:]}.get(engine, self.sizes)
        self.keys += [("round", size, self.context) for size in sizes]

    def probe(self, key: Key) -> Callable[[], float | None]:
        return partial(getattr(self.probes, key[0]), *filter(None, key[1:]))

    def _of(self, probe: str, context: int) -> dict[int, float]:
        return {count: ms for (name, count, at), ms in self.ms.items() if (name, at) == (probe, context)}

    @property
    def steps(self) -> dict[int, float]:
        if 1 not in (steps := self._of("step", self.context)):
            raise SimlabError(f"{self.server.url} streamed too few chunks to time. A proxy may be holding them back.")
        return {size: ms for size, ms in steps.items() if size in self.sizes}

    @property
    def extensions(self) -> dict[int, float]:
        return self._of("extension", self.context)

    @property
    def prefill_token_ms(self) -> float:
        """What a further token adds to the wait for the first, in which the network and a plain step play no part."""
        (short, short_ms), (long, long_ms) = sorted(self._of("prefill", 0).items())
        return max(long_ms - short_ms, 0) / (long - short)

    @property
    def context_ms(self) -> float:
        """What a token of context adds to one request's step. It is 0, for unknown, unless every repeat showed it."""
        if self.longest == self.context or not (far := self._of("step", self.longest)):
            return 0.0
        size = max(far.keys() & self.steps.keys())
        keys = [("step", size, context) for context in (self.context, self.longest)]
        if any(one[keys[1]] <= one[keys[0]] for one in self.samples if one.keys() >= {*keys}):
            return 0.0
        token_ms = (far[size] - self.steps[size]) / size / (self.longest - self.context)
        return float(np.clip(token_ms, 0, 0.9 * self.steps[1] / (self.context + STEPS)))

    @property
    def rounds(self) -> Rounds:
        rounds: Rounds = {}
        for (name, count, _), ms in self.ms.items():
            if name.endswith("round"):
                size, asked = (count, 0) if name == "round" else (1, count)
                rounds.setdefault(size, {})[float(np.median(self.probes.widths[size, asked]))] = ms
        if max(rounds.get(1, [1])) <= 1:
            raise SimlabError(f"{self.server.url} drafted nothing, even on a text that repeats itself.")
        return rounds

    def _logits_share(self) -> float:
        """Return the output layer's share of a token's arithmetic, which an extension does for only one token."""
        meta = found(self.server.client.get("/v1/models"), "data", 0, "meta")
        vocab, hidden, weights = (self.server.count(meta, key, default=0) for key in ("n_vocab", "n_embd", "n_params"))
        return min(vocab * hidden / weights, 0.5) if weights else 0.0

    @property
    def _token_share(self) -> float:
        """The share of what further requests add that further tokens are taken to add.

        Some costs come with each request, such as a recurrent state's. A cached prompt's pass has none of those, but
        lacks the logits. So where it rises far less than a steep curve does, the figure lies halfway between the two.
        """
        steps, passes = self._of("step", SHORT), self.extensions
        if self.extends or not (1 in steps and 1 in passes and len(passes) > 1):
            return 1.0
        width = max(count for count in steps if count <= max(passes))
        rise_ms, least_ms = steps[width] - steps[1], max(float(interpolate(passes, width)) - passes[1], 0)
        is_apart = rise_ms > max(_STEEP_STEPS * steps[1], (1 + CURVE_SPREAD) * least_ms)
        return (rise_ms + least_ms) / (2 * rise_ms) if is_apart else 1.0

    def _level(self, size: int) -> dict[str, Any]:
        step_ms, rises = self.steps[size], {}
        if self.extends and size == 1 and 1 in (passes := self.extensions):
            scale = 1 / (1 - self._logits_share())
            rises = {width: scale * (ms - passes[1]) for width, ms in passes.items()}
        elif not self.extends and size in (passes := self._of("step", SHORT)):
            rises = {n: passes[size * n] - passes[size] for n in self._widths_at(size) if size * n in passes}
        curve = {width: step_ms + self._token_share * max(ms, 0) for width, ms in rises.items() if width > 1}
        return {"target_ms": step_ms, "verify_ms": curve, "verify_estimated": True}

    def labels(self) -> dict[str, Any]:
        server = self.server
        name = "" if server.name == "default_model" else server.name
        source = f"A running server, {' '.join(filter(None, (server.engine, server.version)))}"
        fields: dict[str, Any] = {"basis": "measured", "engine": server.engine, "target": name, "source": source}
        fields |= {"prefill_token_ms": self.prefill_token_ms, "prefill_tokens": float(self.prefill_tokens)}
        return fields | {"context_tokens": float(self.context + STEPS // 2)}

    def plain_profile(self) -> Profile:
        batch = {size: self._level(size) for size in self.steps if size > 1}
        fields = self.labels() | self._level(1) | {"batch": batch, "verify_context_ms": self.context_ms}
        fields["spread"] = {"curve": 2 * CURVE_SPREAD} if self._token_share < 1 else {}
        return make_profile(fields, "The server's profile")


def _run(parts: list[_ServerTimes], repeats: int, show: bool, enough_s: float) -> dict[str, float]:
    """Run every probe once to warm up, and then in shuffled turns, so that a slow spell hits all the servers alike.

    Return the spread of the times.
    """
    with progress_bar("Profile", (1 + repeats) * sum(len(part.keys) for part in parts), show) as advance:
        possible = []
        for part in parts:
            for key in dict.fromkeys(part.keys):
                possible += [(part, key)] if part.probe(key)() is not None else []
            advance(len(part.keys))
        for turn in while_time_allows(repeats, enough_s):
            for part in parts:
                part.samples.append({})
            for part, key in random.Random(turn).sample(possible, len(possible)):
                if ms := part.probe(key)():
                    part.samples[-1][key] = [ms]
            advance(sum(len(part.keys) for part in parts))
    turns = zip(*(part.samples for part in parts))
    pooled = [{(at, key): ms for at, samples in enumerate(turn) for key, ms in samples.items()} for turn in turns]
    times, levels, within = pooled_curve(pooled)
    for at, part in enumerate(parts):
        part.ms = {key: ms for (place, key), ms in times.items() if place == at}
    between = float(np.ptp(levels))  # A machine whose speed drifts also does so between the probes of one turn.
    return {"target": max(within, between / 2)} | ({"repeats": between} if len(levels) > 1 else {})


def _tell(parts: list[_ServerTimes], repeats: int) -> None:
    for part in parts:
        counts = [count if name in ("step", "round") else 1 for name, count, _ in part.keys]
        text = (
            f"Timing {part.server.url} with about {(1 + repeats) * sum(counts):,} short completions, up to "
            f"{max(counts)} at once, after prompts of up to {part.prefill_tokens:,} tokens."
        )
        notify("sending", text, part.server.url, severity="info")


def _parts(
    target: RemoteServer, drafter: RemoteServer | None, plan: TimingPlan, has_base: bool
) -> list[_ServerTimes | None]:
    """Return the plain server's part, the speculating server's, and that of a draft model that is served alone."""
    first = _ServerTimes(target, plan)
    if drafter is target:
        if first.probes.served.speculates is False:
            raise SimlabError(f"{target.url} was started with no drafter. Leave out --drafter served.")
        first.plan_rounds()
        return [None, first, None]
    if first.probes.served.speculates:
        raise SimlabError(f"{target.url} speculates. Give --drafter served, or a plain server as --target.")
    if has_base:
        raise SimlabError("--hardware and --target-ms stand in for a plain server, so they go with --drafter served.")
    first.plan_steps(with_curve=True)
    if drafter is None:
        return [first, None, None]
    if drafter.engine != target.engine:
        raise SimlabError(f"{target.url} runs {target.engine}, but {drafter.url} runs {drafter.engine}.")
    second, is_same = _ServerTimes(drafter, plan), same_model(target.name, drafter.name)
    if second.probes.served.speculates or (is_same and drafter.engine == "mlx"):
        if not is_same:
            raise SimlabError(f"{drafter.url} speculates for {drafter.name}, but {target.url} serves {target.name}.")
        second.plan_rounds()
        return [first, second, None]
    second.plan_steps(with_curve=second.extends)
    return [first, None, second]


def measure_running(
    target: RemoteServer,
    drafter: RemoteServer | None,
    plan: TimingPlan,
    *,
    method: str | None = None,
    base: Profile | None = None,
    target_ms: float | None = None,
    show: bool = False,
    enough_s: float = math.inf,
    tell: bool = True,
) -> Profile:
    """Measure a profile. `drafter` is `target` itself for its own drafter, and `base` then has its plain times."""
    plain, speculating, alone = found_parts = _parts(target, drafter, plan, bool(base or target_ms))
    parts = [part for part in found_parts if part]
    if tell:
        _tell(parts, plan.repeats)
    spread = _run(parts, plan.repeats, show, enough_s) | {"curve": CURVE_SPREAD}
    spread["drafter"] = spread["target"] = max(spread["target"], _LEAST_SPREAD)
    profile = plain.plain_profile() if plain else base
    if alone and profile:
        times = alone.steps, alone.extensions, alone.prefill_token_ms, alone.context_ms
        profile = with_draft_model(profile, alone.server.name, *times)
    if speculating:
        served, rounds = speculating.probes.served, speculating.rounds
        method = method or (served.method if served.method in METHODS else None)
        method = method or ("draft_model" if target.engine == "mlx" else None)
        if method is None:
            text = f"{speculating.server.url} does not name its drafter's method. --method gives surer figures."
            notify("method-assumed", text, speculating.server.url)
        is_guess = profile is None
        profile = profile or guessed_target(speculating.labels(), rounds, method, target_ms)
        profile = with_rounds(profile, rounds, method, served.model, speculating.prefill_token_ms, is_guess)
    assert profile
    if plain and not profile.verify_ms:
        text = f"{target.url} gives no verify curve, as it did not decode requests together, or kept no prompt cached."
        notify("no-curve", text, target.url)
    if drafter is None:
        del spread["drafter"]
    if lacking := [size for size in plan.batch_sizes if size > 1 and size not in profile.batch]:
        text = f"{target.url} did not run {min(lacking)} requests at once, so no such batch is timed."
        notify("batch-not-full", text, target.url)
    spread = profile.spread | {key: max(share, profile.spread.get(key, 0)) for key, share in spread.items()}
    return make_profile(profile.model_dump() | {"spread": spread}, "The server's profile")


def usual_context(server: RemoteServer, wanted: int = _CONTEXT) -> int:
    """Return the wanted length of prompt, or as much of it as leaves the server room to decode."""
    return max(min(wanted, (server.context_tokens or 2 * wanted) // 2), 2 * SHORT)


@public
def profile_server(
    target: str,
    drafter: str | None = None,
    *,
    method: str | None = None,
    hardware: ProfileLike | None = None,
    target_ms: float | None = None,
    widths: Sequence[int] = (),
    batch_sizes: Sequence[int] = (),
    context: int | None = None,
    long_context: int = _LONG_CONTEXT,
    repeats: int = _REPEATS,
    api_key_env: str | None = None,
    progress: bool = False,
) -> Profile:
    """Measure a running vLLM, SGLang, llama-server or mlx-lm at the URL `target`. Nobody else may be using it.

    `drafter` is the URL of a draft model's server, or of the same target with speculation on. Or it is "served", where
    `target` itself speculates. The plain times are then those of the profile `hardware`, or else are estimated, with
    the help of `target_ms` if that is given. `method` names the drafter's method, which most servers do not show.
    """
    check_range("--repeats", repeats, 1, 1000)
    check_range("--context", context or 2 * SHORT, 2 * SHORT, MAX_PROMPT_TOKENS)
    check_range("--long-context", long_context, 0, MAX_PROMPT_TOKENS)
    check_range("--target-ms", 1 if target_ms is None else target_ms, 1e-3, 1e6)
    for flag, counts, most in (
        ("--widths", widths, MAX_DRAFT_TOKENS + 1),
        ("--batch-sizes", batch_sizes, MOST_STREAMS),
    ):
        for count in counts:
            check_range(flag, count, 1, most)
    if drafter not in (None, SERVED) and not is_url(drafter):
        raise SimlabError("With a running server, --drafter is the address of a second server, or the word served.")
    if method and not drafter:
        raise SimlabError("--method says what kind of drafter --drafter is.")
    method, base = method and METHODS.named(method).name, None if hardware is None else load_profile(hardware)
    with contextlib.ExitStack() as held:

        def opened(url: str) -> RemoteServer:
            server = connect(url, api_key_env, MOST_STREAMS)
            held.enter_context(server.client)
            return server

        server = opened(target)
        second = server if drafter in (SERVED, target) else opened(drafter) if drafter else None
        if base:
            if base.engine not in ("", server.engine) or not same_model(base.target, server.name):
                raise SimlabError(f"'{base.name}' times {base.target} on {base.engine}, which {server.url} is not.")
            timed_at = max(round(base.context_tokens) - STEPS // 2, 0)
            if context not in (None, timed_at) or not {*batch_sizes} <= {1, *base.batch} or target_ms:
                raise SimlabError(f"--context, --batch-sizes and --target-ms must be those of '{base.name}'.")
            context, batch_sizes = timed_at, batch_sizes or [1, *(n for n in base.batch if n <= MOST_STREAMS)]
        elif not batch_sizes:
            slots = server.slots or MOST_STREAMS
            batch_sizes = [size for size in _BATCH_SIZES if size <= slots and server.engine != "mlx"]
        plan = TimingPlan(context or usual_context(server), long_context, widths, batch_sizes, repeats)
        return measure_running(server, second, plan, method=method, base=base, target_ms=target_ms, show=progress)
