"""The stages of a recording through servers, whether simlab starts them or finds them running. None needs torch."""

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.limits import MAX_DRAFT_TOKENS, check_range
from simlab.core.progress import progress_bar
from simlab.core.prompts import Prompt
from simlab.core.tokens import PromptEncoder
from simlab.engines.remote.server import RemoteServer
from simlab.engines.remote.tokenizer import RemoteTokenizer
from simlab.recording import saved
from simlab.recording.journal import Journal
from simlab.recording.plan import Item, drafted_ids, shard_of, turn_by_turn
from simlab.recording.served_model import ServedDraftModel
from simlab.recording.workload import Workload
from simlab.traces import Trace, TraceLike

Work = Callable[[Item], dict[str, Any]]  # It returns some of a request's fields, in the open form.


def in_parallel(work: Callable[[Any], Any], items: Iterator[Any], threads: int) -> Iterator[tuple[Any, Any]]:
    """Yield each item with its result. After a failure none is started, but those under way are still yielded.

    The threads are daemons, so that Ctrl-C does not wait for a server.
    """
    finished: queue.SimpleQueue[tuple[Item, Any]] = queue.SimpleQueue()

    def run(item: Item) -> None:
        try:
            finished.put((item, work(item)))
        except BaseException as error:
            finished.put((item, error))

    running, failure = 0, None
    while True:
        for item in itertools.islice(items, 0 if failure else threads - running):
            threading.Thread(target=run, args=(item,), daemon=True).start()
            running += 1
        if not running:
            break
        (item, result), running = finished.get(), running - 1
        if isinstance(result, BaseException):
            failure = failure or result
        else:
            yield item, result
    if failure:
        raise failure


class ServerRecording:
    """The stages of one recording. Each skips the requests that the journal already holds.

    A stage starts no further request once the time `enough_s` has passed, on the clock of `time.monotonic`, provided
    that `least` are done.
    """

    def __init__(self, workload: Workload, depth: int, show: bool) -> None:
        check_range("--depth", depth, 1, MAX_DRAFT_TOKENS)
        self.workload, self.depth, self._show = workload, depth, show
        self.items: list[Item] = []
        self.header: dict[str, Any] = {"kind": "tokens", "max_new_tokens": workload.budget} | workload.sampling
        self.eos: list[int] = []  # The tokens at which outputs stop are added to these.
        self.versions: dict[str, Any] = {}
        self.encoder: PromptEncoder | None = None

    def encode(self, tokenizer: RemoteTokenizer, prompts: list[Prompt]) -> PromptEncoder:
        self.encoder = encoder = self.workload.encoder(tokenizer)
        self.header |= encoder.header_fields()
        self.items = [Item.of(prompt, encoder) for prompt in prompts]
        return encoder

    def take_completions(self, tokenizer: RemoteTokenizer, source: TraceLike) -> Work:
        """Make the items from outputs that exist already, and return the work of the stage "output"."""
        trace = saved.as_trace(source)
        given = saved.outputs(trace or source, tokenizer, self.eos or tokenizer.eos, self.workload)
        self.items, self.eos = given.items, [*given.eos]
        self.workload = replace(self.workload, max_new_tokens=given.max_new_tokens)
        self.header |= given.origin | {"max_new_tokens": given.max_new_tokens}
        if trace:
            self.header.setdefault("target", trace.header.target)
        return lambda item: self.output_fields(tokenizer, item, item.output, False)

    def keep_shard(self, shard: str | None) -> None:
        if shard is not None:
            self.items, part = shard_of(self.items, shard)
            self.header |= part

    def check_room(self, server: RemoteServer, draft_tokens: int = 0) -> None:
        """Refuse a request that may not fit in the server's context, with a draft of this length at its end."""
        is_llamacpp = server.engine == "llamacpp"
        for item in self.items:
            output = len(item.output) + draft_tokens if item.output else self.workload.budget + draft_tokens
            over = len(item.prompt) + output + 2 * is_llamacpp - (server.context_tokens or math.inf)
            if over > 0:
                flag = "-c" if is_llamacpp else "context"
                raise SimlabError(
                    f"Request '{item.id}' may outgrow the server's context by {over:,} tokens. Give a larger {flag}, "
                    "or a lower --max-new-tokens."
                )

    def run(
        self, journal: Journal, stage: str, work: Work, threads: int = 1, enough_s: float = math.inf, least: int = 1
    ) -> None:
        """Do the work for each request that lacks this stage, and afterwards keep only the requests that have it."""
        done: list[Item] = []

        def complete(items: list[Item]) -> list[Item]:
            left = journal.left(stage, items)
            numbered = enumerate(left, len(done) + len(items) - len(left))
            started = (item for count, item in numbered if count < least or time.monotonic() <= enough_s)
            with progress_bar("Target" if stage == "output" else "Drafter", len(left), self._show) as advance:
                for item, fields in in_parallel(work, started, threads):
                    journal.write(stage, fields, item)
                    advance(1)
            items = [item for item in items if journal.has(stage, item)]
            for item in items if stage == "output" else ():
                stored = journal.read("output", item)
                item.output, self.eos[:] = stored["output"], dict.fromkeys([*self.eos, *stored["eos"]])
            done.extend(items)
            return items

        self.items = (
            turn_by_turn(self.items, self.encoder, self.eos, complete) if stage == "output" else complete(self.items)
        )

    @staticmethod
    def output_fields(tokenizer: RemoteTokenizer, item: Item, output: list[int], stopped: bool) -> dict[str, Any]:
        fields = {"output": output, "token_text": tokenizer.texts([*item.prompt, *output])}
        return fields | {"text": tokenizer.pieces(output), "eos": output[-1:] if stopped else []}

    def completing(self, tokenizer: RemoteTokenizer) -> Work:
        """Return the work of the stage "output", on the tokenizer's server."""
        server, workload = tokenizer.server, self.workload

        def complete(item: Item) -> dict[str, Any]:
            # With its cache, llama-server's arithmetic would depend on the request before.
            cached, fields = server.engine != "llamacpp", workload.request_fields(item.id)
            reply = server.complete(item.prompt, workload.budget, cached, **fields)
            return self.output_fields(tokenizer, item, reply.tokens, reply.finish == "stop")

        return complete

    def drafting(self, tokenizer: RemoteTokenizer) -> Work:
        """Return the work of the stage "drafts", for the draft model of the tokenizer's server."""
        model = ServedDraftModel(tokenizer.server, self.depth, self.workload.budget)

        def draft(item: Item) -> dict[str, Any]:
            fields = model.record(item)
            return fields | {"token_text": tokenizer.texts(drafted_ids(fields))}

        return draft

    def trace(self, journal: Journal, name: str) -> Trace:
        within, texts, counts = set(), {}, {"flipped": 0, "retokenised": 0}

        def stored(item: Item) -> dict[str, Any]:
            output, drafts = (journal.read(stage, item) or {} for stage in ("output", "drafts"))
            del output["eos"]
            within.update(output["output"][:-1])
            texts.update(drafts.pop("token_text", {}) | output.pop("token_text"))
            counts["retokenised"] += output.pop("retokenised", 0)
            counts["flipped"] += len(drafts.get("flipped", ()))
            return item.fields() | output | drafts

        for item in self.items:  # The header comes first, and needs something of every request.
            stored(item)
        facts: dict[str, Any] = {
            "eos": sorted({*self.eos} - within),
            "token_text": texts,
            "versions": self.versions,
        }
        facts |= {key: count for key, count in counts.items() if count}
        return Trace.from_requests(self.header | facts, map(stored, self.items), name)
