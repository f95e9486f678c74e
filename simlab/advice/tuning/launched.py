"""The part of `tune` for vLLM, SGLang and mlx-lm, whose servers are started from the user's own command."""

import contextlib
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from simlab.advice.tuning.setup import (
    PLAIN,
    Clock,
    EngineSetup,
    Finalist,
    Replays,
    Source,
    Unrecorded,
    items_of,
    journaled,
    mean_context,
)
from simlab.core.errors import SimlabError, one_of
from simlab.core.limits import check_range
from simlab.core.notes import Note
from simlab.core.prompts import Prompt
from simlab.drafters.methods import DRAFT_MODEL, METHODS, method_name
from simlab.drafters.specs import RECORDED, drafter_grid, spec_of
from simlab.engines.base import ENGINES, Drafting
from simlab.engines.profiling.from_url import MOST_STREAMS, TimingPlan, measure_running, usual_context
from simlab.engines.remote.launch import Launch, LaunchedServer, UnknownFlag
from simlab.engines.remote.process import OutOfTime
from simlab.engines.remote.server import RemoteServer, identify
from simlab.engines.remote.streams import QuietServer, Timed, timed_together
from simlab.engines.remote.tokenizer import RemoteTokenizer
from simlab.hardware.profile import make_profile, short_name
from simlab.hardware.shapes.config import read_config
from simlab.recording.from_url import UrlRecording
from simlab.recording.journal import Journal
from simlab.recording.plan import Item
from simlab.recording.stages import in_parallel
from simlab.recording.workload import Workload
from simlab.simulation.sweeps.as_timed import draft_length
from simlab.traces import Trace

LAUNCHED_ENGINES = ("vllm", "sglang", "mlx")
_DEPTH, _BLOCK_DEPTH = 8, 15  # These are the usual longest drafts.
_COUNTING = {"vllm": "--per-request-spec-decode-metrics detailed"}  # These flags let a served drafter be recorded.
_REPLAYED = {("vllm", "ngram"): "lookup:match=latest,pad=1", ("vllm", "suffix"): "suffix"}  # These need no recording.
_HEADS = re.compile(r"eagle[-_]?3|eagle|dflash[-_]?2|dflash|dspark|mtp|nextn|assistant")
_IN_FLIGHT = 8  # A recording has at least this many requests in flight.
_PROFILE_REPEATS = 5
_RIVALS = 2  # This many further lengths of the best drafter are timed, as the profile knows only one for sure.


def _drafting(name: str, method: str | None) -> Drafting:
    """Return the drafter that a method's name stands for, or else a model, whose config or name shows its method."""
    if (named := {"lookup": "ngram"}.get(name.lower(), name.lower())) in METHODS and not Path(name).exists():
        if METHODS[named].has_model:
            raise SimlabError(f"Give the {named} drafter's name or folder as --drafter, and --method {named}.")
        return Drafting(named)
    hint = short_name(name)
    if (Path(name) / "config.json").is_file():
        hint = str(read_config(name).get("speculators_model_type", "architectures", default="")) + " " + hint
    head = _HEADS.search(hint.lower())
    hinted = DRAFT_MODEL.name if head is None else "mtp" if head[0] == "assistant" else method_name(head[0])
    return Drafting(METHODS.named(method).name if method else hinted, name)


class LaunchedSetup(EngineSetup):
    """Each drafter has a start of its own, in which it is recorded and its rounds are timed."""

    def __init__(
        self,
        engine: str,
        launch: Launch,
        drafters: Sequence[str],
        workload: Workload,
        *,
        method: str | None = None,
        concurrency: int = 1,
        depth: int | None = None,
        show: bool = False,
        deadline_s: float = math.inf,
    ) -> None:
        super().__init__(workload, deadline_s)
        self.engine, self.program = ENGINES[one_of("engine for --launch", engine, LAUNCHED_ENGINES)], engine
        check_range("--concurrency", concurrency, 1, MOST_STREAMS)
        if concurrency > 1 and not self.engine.batches:
            raise SimlabError(f"{engine} speculates for one request at a time. Leave out --concurrency.")
        self.launch, self.concurrency, self._depth, self._show = launch, concurrency, depth, show
        self._names, self._method = list(drafters), method
        self._named = [replace(_drafting(name, method), batch_size=concurrency) for name in dict.fromkeys(drafters)]
        if method and not any(one.model for one in self._named):
            raise SimlabError("--method says what kind of model --drafter is.")
        if engine == "mlx" and not (drafters and launch.value_of("--model")):
            raise SimlabError("mlx needs a draft model as --drafter, and the target as --model within --launch.")
        ngrams = [Drafting("ngram", batch_size=concurrency)] if engine == "vllm" or not drafters else []
        self._drafters = sorted(dict.fromkeys([*self._named, *ngrams]), key=lambda one: not one.rule.cost.passes)
        for drafting in self._drafters:
            self.engine.check(drafting)
        self.most_sources = len(self._drafters)
        self._grids: list[tuple[Drafting, list[str]]] = []  # Each source has its drafter, and the specs that replay it.
        self._prompts: dict[str, Any] = {}  # These go to a server that takes no ids, by the requests' ids.
        self._items: list[Item] = []

    def _longest(self, drafting: Drafting) -> int:
        return self._depth or (_BLOCK_DEPTH if drafting.rule.drafts == "block" else _DEPTH)

    def _kind(self, drafting: Drafting) -> str:
        kind = {"ngram": "n-grams", "draft_model": "draft model"}.get(drafting.method, drafting.method)
        is_shared = sum(one.method == drafting.method for one in self._drafters) > 1
        return f"{kind} {drafting.model}" if is_shared and drafting.model else kind

    def journal(self, folder: Path) -> Journal:
        settings = {"kind": "tune", "launch": self.launch.command, "concurrency": self.concurrency}
        sizes = {"max_new_tokens": self.workload.budget, "depth": self._depth}
        return Journal(folder, settings | self.workload.encoding | self.workload.sampling | sizes)

    @contextlib.contextmanager
    def _serve(self, settings: str) -> Iterator[RemoteServer]:
        before_s = time.monotonic()
        with LaunchedServer(self.launch, settings, self.deadline_s) as process:
            self.start_s, server = time.monotonic() - before_s, identify(process)
            if server.engine != self.engine.name:
                raise SimlabError(f"--launch starts a server of the kind {server.engine}, not {self.engine.name}.")
            yield server

    def _recording(self, server: RemoteServer, depth: int) -> UrlRecording:
        files = None if server.takes_ids else Path(self.launch.value_of("--model") or "").expanduser()
        in_flight = max(self.concurrency, _IN_FLIGHT) if self.engine.batches else 1
        workload = replace(self.workload, limit=None)  # The prompts have been read, and their turns may be more.
        recording = UrlRecording(RemoteTokenizer(server, files), workload, depth, self._show, in_flight)
        recording.header |= {"target": short_name(str(files)) if files else server.name, "server": server.engine}
        return recording

    def _profile(self, server: RemoteServer, plan: TimingPlan, enough_s: float, **drafter: Any) -> dict[str, Any]:
        own, times = server if drafter else None, {"show": self._show, "enough_s": enough_s, "tell": False}
        profile = measure_running(server, own, plan, **times, **drafter)  # type: ignore[arg-type]
        if self.concurrency > 1 and self.concurrency not in profile.batch:
            raise SimlabError(
                f"The server does not run {self.concurrency} requests at once. Lower --concurrency, or raise the "
                "server's limit in --launch."
            )
        return profile.model_dump()

    def _plain(self, journal: Journal, prompts: list[Prompt], clock: Clock) -> dict[str, Any]:
        """Record the target's outputs and time its passes. Return those as the journal keeps them."""
        with self._serve(PLAIN) as server:
            recording = self._recording(server, 1)
            work = recording.take_prompts(prompts)
            recording.check_room(server)
            recording.run(journal, "output", work, recording.threads(server), clock.end_s("target"), least=2)
            clock.tell("Measuring what a step costs.")
            widths = range(2, max(map(self._longest, self._drafters)) + 2)
            context = usual_context(server, mean_context(recording.items))
            plan = TimingPlan(context, 0, list(widths), [self.concurrency], _PROFILE_REPEATS)
            fields: dict[str, Any] = {"profile": self._profile(server, plan, clock.end_s("drafter")), "plan": plan}
            as_chat = self.workload.chat is not False and not server.takes_ids and recording.tokenizer.chat_template
            texts = () if server.takes_ids else recording.items
            fields["prompts"] = {item.id: _as_text(item.source, bool(as_chat)) for item in texts if item.source}
        return fields | _stored(recording.trace(journal, "trace")) | {"start_s": self.start_s}

    def _drafter(self, journal: Journal, drafting: Drafting, plain: dict[str, Any], enough_s: float) -> dict[str, Any]:
        """Record a drafter, unless simlab replays its rule, and time its rounds at its longest draft."""
        depth, outputs, fields = self._longest(drafting), _trace(plain), {}
        records = bool(drafting.rule.cost.passes)
        flags = f"{self.engine.settings_at(depth, drafting)} {_COUNTING.get(self.engine.name, '') * records}".strip()
        with self._serve(flags) as server:
            if records:
                recording = self._recording(server, depth)
                work = recording.take_completions(recording.tokenizer, outputs)
                drafts, threads = recording.use_served(drafting.method), recording.threads(server)
                recording.header["drafter"] = drafting.model or drafting.method
                with Journal(journal.folder / f"drafter-{self._drafters.index(drafting)}", recording.header) as own:
                    recording.run(own, "output", work, threads)
                    recording.run(own, "drafts", drafts, threads, enough_s, least=2)
                    fields = _stored(recording.trace(own, "trace"))
                    own.discard()
            base = make_profile(plain["profile"], "The server's profile")
            profile = self._profile(server, TimingPlan(*plain["plan"]), enough_s, method=drafting.method, base=base)
        return plain | fields | {"profile": profile | {"drafter": drafting.model or ""}}

    def _can_replay(self, drafting: Drafting) -> bool:
        if not drafting.rule.cost.passes:
            return (self.engine.name, drafting.method) in _REPLAYED
        return self.engine.name != "mlx" and not self.workload.temperature

    def sources(self, journal: Journal, prompts: list[Prompt], repeats: int, clock: Clock) -> list[Source]:
        key = [[prompt.id, prompt.content] for prompt in prompts]
        plain = journaled(journal, ["plain", key], partial(self._plain, journal, prompts, clock))
        self._items, self.start_s, sources = items_of(_trace(plain)), plain["start_s"], []
        self._prompts = plain["prompts"]
        for done, drafting in enumerate(self._drafters):
            stored, kind = None, self._kind(drafting)
            share_s = (clock.end_s("profile") - time.monotonic()) / (len(self._drafters) - done)
            if self._can_replay(drafting):
                clock.tell(f"Starting the server with {kind}.")
                work = partial(self._drafter, journal, drafting, plain, time.monotonic() + share_s)
                try:
                    stored = journaled(journal, [drafting.method, drafting.model, key], work)
                except UnknownFlag as error:
                    if error.flag not in _COUNTING.get(self.engine.name, ""):  # An older vLLM cannot be recorded.
                        raise
                except SimlabError as error:
                    if isinstance(error, OutOfTime) or drafting in self._named or not self._named:
                        raise
                    self.notes.append(Note("drafter-left-out", f"N-grams were left out. {error}"))
                    continue
            if stored is None:
                self.heads.append(Unrecorded(kind, drafting, self._longest(drafting)))
                continue
            sources.append(Source(_trace(stored), make_profile(stored["profile"], kind), drafting.model))
            spec = _REPLAYED.get((self.engine.name, drafting.method), RECORDED)
            self._grids.append((drafting, [spec_of(one) for one in drafter_grid(spec, search=True)]))
        return sources or [Source(_trace(plain), make_profile(plain["profile"], "The server's profile"))]

    def explore(self, search: Replays) -> None:
        for source, (drafting, specs) in enumerate(self._grids):
            search.add(self._kind(drafting), specs, [f"static:k=1..{self._longest(drafting)}"], source)

    def rivals(self, search: Replays) -> list[Finalist]:
        return search.runners_up(_RIVALS)

    def _timed(self, settings: str, items: Sequence[Item]) -> tuple[list[Timed], float]:
        """Return the requests' times at the user's load, and the tokens that a mean step drafted."""
        k, budget = draft_length(settings), self.workload.budget
        with self._serve(settings) as server:
            sent: list[int] = []

            def ask(item: Item, cached: bool, tokens: int) -> Timed:
                prompt, fields = self._prompts.get(item.id, item.prompt), self.workload.request_fields(item.id)
                if not server.takes_ids:
                    fields |= {"num_draft_tokens": k, "chat_template_kwargs": self.workload.chat_template_kwargs or {}}
                sent.append(len(prompt))
                return timed_together(server, [prompt], tokens, cached, **fields)[0]

            ids = {item.id for item in items}
            others = [item for item in self._items if item.id not in ids] or self._items
            warming = items[0].prompt[-1:] if server.takes_ids else "1, 2, 3,"
            quiet = QuietServer(server)
            quiet.timed([warming] * self.concurrency, 2 * k + 4, cached=False)
            before, (timed, steps) = quiet.counters, _at_load(ask, items, others, self.concurrency, budget)
            quiet.check(sum(sent))
        drafted = quiet.counters.drafted
        return timed, k if drafted is None else min((drafted - (before.drafted or 0)) / max(steps, 1), k)

    def totals(self, settings: str, items: Sequence[Item]) -> list[list[float]]:
        timed, drafted = self._timed(settings, items)
        return [
            [
                1 + one.decoded,
                drafted * len(one.steps),
                (one.decoded - len(one.steps)) * bool(drafted),
                one.decode_ms,
                one.ids == item.output if one.ids else one.last["usage"]["completion_tokens"] == len(item.output),
                one.first_ms,
            ]
            for item, one in zip(items, timed)
        ]

    def rounds(self, settings: str, items: Sequence[Item]) -> list[Sequence[Sequence[float]]]:
        k, (timed, _) = draft_length(settings), self._timed(settings, items)
        return [[(k, min(round(step.tokens) - 1, k or math.inf), step.ms) for step in one.steps] for one in timed]

    def command(self, settings: str) -> str:
        return self.launch.line(settings)

    def arguments(self) -> list[object]:
        given = [("--engine", self.engine.name), ("--launch", self.launch.command)]
        given += [("--drafter", name) for name in self._names] + [("--method", self._method or "")]
        given += [("--concurrency", str(self.concurrency) * (self.concurrency > 1))]
        return [
            word
            for flag, value in [*given, ("--api-key-env", self.launch.api_key_env)]
            if value
            for word in (flag, value)
        ]


def _stored(trace: Trace) -> dict[str, Any]:
    return {"header": trace.header.fields(), "requests": list(trace.requests())}


def _trace(stored: dict[str, Any]) -> Trace:
    return Trace.from_requests(stored["header"], stored["requests"])


def _as_text(prompt: Prompt, as_chat: bool) -> Any:
    content: Any = prompt.content
    if isinstance(content[0], int):
        raise SimlabError("mlx-lm takes no token ids. Give the prompts as text.")
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return messages if as_chat else "\n\n".join(message["content"] for message in messages)


def _at_load(
    ask: Callable[[Item, bool, int], Timed], items: Sequence[Item], others: Sequence[Item], load: int, tokens: int
) -> tuple[list[Timed], int]:
    """Time the items while `load` requests are always in flight. Return their times, and the steps of all requests.

    The other prompts fill the batch. The first of them end at even intervals, so that prefills are spread out as they
    are on a busy server. A prompt that comes again is kept out of the server's cache.
    """
    fillers = ((None, item, lap == 0) for lap in itertools.count() for item in others)
    timed, steps = dict[int, Timed](), 0

    def requests() -> Iterator[Any]:
        for place in range(load if load > 1 else 0):
            yield *next(fillers), max(tokens * (place + 1) // load, 2)
        yield from ((place, item, True, tokens) for place, item in enumerate(items))
        while len(timed) < len(items):
            yield *next(fillers), tokens

    for (place, *_), one in in_parallel(lambda request: ask(*request[1:]), requests(), load):
        steps += len(one.steps)
        if place is not None:
            timed[place] = one
    return [timed[place] for place in range(len(items))], steps
